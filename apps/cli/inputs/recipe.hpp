#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "flags/flags.hpp"
#include "inputs/training_data.hpp"
#include "troupe/lm/model_folder.hpp"
#include "troupe/pipeline/pipe.hpp"

namespace troupe::cli {

/// A training run with every default filled in. Making one reads and checks all of the user's
/// input, so that a mistake shows before any process starts.
struct Recipe {
  explicit Recipe(const TrainFlags& flags);

  lm::ModelFolder model;
  TrainingData data;
  ChatTuning chat;
  lm::Samples training_samples, validation_samples;
  int64_t batch;
  int microbatches;
  lm::PackedSamples training, validation;
  Loader loader;

  int64_t sample_tokens;
  bool saves;

  int64_t steps;
  std::function<double(int64_t)> lr;
  ClusterOptions cluster;
  PipeOptions pipe;
  Plan plan;  ///< For stages that are all alike.
  bool recomputes_to_fit = false;
  double dpo_beta = 0.1;

  /// Turns recomputation on, if the flags leave that open and the run would not fit `stages`
  /// without. Making a recipe does this already for stages that share this machine.
  void fit_memory(const TrainFlags& flags, const std::vector<Capacity>& stages);

  /// What each stage can count on there.
  std::vector<Capacity> survey(Cluster& nodes) const;

  /// For one replica.
  PlanOptions plan_options() const;
  /// The tokens of a step, from 1.
  int64_t tokens_in(int64_t step) const { return training.work(loader.indices(step - 1)).tokens; }
  /// What there is to compute in an average step.
  lm::Workload usual_work() const;
  /// An average microbatch, for timing the layers.
  Batch usual_microbatch() const;
  /// Each layer's cost for that microbatch, timed on this machine's CPU.
  std::vector<Cost> timed_costs() const;
  /// What the run reads, and how often, for the user.
  std::vector<std::string> description() const;

 private:
  void prepare_dpo(const TrainFlags& flags);
  void note_activations();
};

}  // namespace troupe::cli
