#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "inputs/recipe.hpp"

namespace troupe::cli {

/// For DPO: the log-odds of pairs under the model as it is before training.
class ReferenceScores {
 public:
  /// Scores that are kept nowhere.
  ReferenceScores() = default;
  /// Scores that are kept at `path`. A resumed run takes up those that are there, unless they are
  /// damaged, or from another model, precision or run.
  ReferenceScores(std::filesystem::path path, const Recipe& recipe,
                  const CheckpointOptions& checkpoints);

  void save() const;

  /// Gives each pair that the run will meet its score. If some are not known yet, the model runs on
  /// the nodes, and has left them when this returns, so it costs the run no memory.
  void measure(Cluster& cluster, Recipe& recipe);

 private:
  std::string checksum() const;

  std::filesystem::path path_;
  std::string run_;
  std::map<std::string, double> log_odds_;  // By the checksum of a pair's tokens.
};

}  // namespace troupe::cli
