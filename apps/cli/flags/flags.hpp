#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "flags/data_flags.hpp"
#include "troupe/actors/program.hpp"
#include "troupe/lm/config.hpp"
#include "troupe/pipeline/pipe.hpp"

namespace troupe::cli {

void add_model_option(Command& command, std::string& model);

/// Where and how a command's stages compute.
struct StageFlags {
  ClusterOptions cluster;
  Devices devices;
  std::optional<Precision> precision;
  lm::Quantization quantization = lm::Quantization::none;

  void add_to(Command& command);
  /// Throws an `InputError` if local stages could not have their devices.
  void check_devices() const;
  /// For each replica: what the flags say, or else its share of the GPUs or of `on_cpu`.
  int stages(int on_cpu) const;
  /// For a pipe that computes so, and starts from `weights`.
  PipeOptions pipe_options(const Weights& weights) const;
};

/// What `train` and `plan` were told. An empty optional has a default that depends on the rest.
struct TrainFlags : StageFlags {
  TrainFlags() { cluster.replicas = 0; }  // Until it is known whether a resumed run says otherwise.

  std::string model;
  DataFlags data;
  std::vector<std::filesystem::path> val_data;
  std::filesystem::path out, metrics, trace;
  bool overwrite = false;
  bool resume = false;
  /// The resumed run began from a config in its own --out, where it has since saved weights.
  bool began_at_random = false;
  std::optional<int64_t> checkpoint_every;
  RecoveryOptions recovery;
  std::string settings;  ///< Those that were given, as --config reads them.

  std::string schedule = "auto";
  std::string recompute = "auto";
  bool graphs = false;
  std::string balance = "estimate";
  std::vector<int> layers_per_partition;  ///< If `--balance` gave a list.

  std::optional<int> microbatches;
  std::optional<int64_t> batch, seq, steps, epochs;
  std::optional<std::chrono::duration<double>> max_time;
  int64_t seed = 0;

  std::optional<std::string> optimizer;  ///< "adamw" or "muon"
  std::optional<double> lr, min_lr, dropout, router_loss, dpo_beta;
  std::optional<int64_t> warmup;
  std::optional<double> beta1, beta2, momentum, weight_decay, clip;

  std::optional<int64_t> lora_rank;
  std::optional<double> lora_alpha;
  std::vector<std::string> lora_targets, lora_saved;
  bool frozen_tokens = false;

  bool no_shuffle = false;
  double val_fraction = 0;
  std::optional<int64_t> eval_every, sample;

  void add_to(Command& command);
};

}  // namespace troupe::cli
