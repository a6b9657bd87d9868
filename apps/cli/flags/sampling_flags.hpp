#pragma once

#include <cstdint>
#include <optional>

#include "troupe/actors/program.hpp"
#include "troupe/lm/sample.hpp"

namespace troupe::cli {

/// How tokens are drawn. What the flags leave open comes from the model's generation_config.json.
struct SamplingFlags {
  std::optional<int64_t> max_tokens, top_k;
  std::optional<double> temperature, top_p, min_p, repetition_penalty;
  int64_t seed = 0;

  void add_to(Command& command);
  lm::SampleOptions options(const lm::GenerationConfig& model, int64_t prompt_tokens) const;
};

}  // namespace troupe::cli
