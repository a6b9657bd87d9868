#pragma once

#include <cstdint>
#include <vector>

#include "troupe/pipeline/pipe.hpp"

namespace troupe::lm {

struct SampleOptions {
  int64_t tokens = 0;
  int64_t context = 0;  ///< How many of the latest tokens the model sees.
  double temperature = 0.8;
  uint64_t seed = 0;
};

/// The ids that a language model draws after `prompt`, which must not be empty.
std::vector<int64_t> sample(Pipe& pipe, std::vector<int64_t> prompt, const SampleOptions& options);

}  // namespace troupe::lm
