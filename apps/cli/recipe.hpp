#pragma once

#include <cstdint>
#include <functional>

#include "flags.hpp"
#include "troupe/lm/corpus.hpp"
#include "troupe/lm/model_folder.hpp"
#include "troupe/pipeline/pipe.hpp"

namespace troupe::cli {

/// A training run with every default filled in. Making one reads and checks all of the user's
/// input, so that a mistake shows before any process starts.
struct Recipe {
  explicit Recipe(const TrainFlags& flags);

  lm::ModelFolder model;
  lm::Corpus corpus;
  int64_t seq;
  lm::Samples training;
  lm::Samples validation;
  Loader loader;

  std::optional<lm::Tokenizer> sample_tokenizer;  ///< If there will be a sample.
  int64_t sample_tokens;

  int64_t steps;
  std::function<double(int64_t)> lr;
  ClusterOptions cluster;
  PipeOptions pipe;
  Plan plan;  ///< For stages that are all alike.

  /// For one replica.
  PlanOptions plan_options() const;
  /// A microbatch as large as any that will come.
  Batch microbatch() const { return scatter(loader.batch(0).input, pipe.microbatches).front(); }
};

}  // namespace troupe::cli
