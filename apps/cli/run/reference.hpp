#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "inputs/recipe.hpp"

namespace troupe::cli {

/// For DPO: the log-odds of pairs under the model as it is before training.
class ReferenceScores {
 public:
  /// Takes up what `save` has written. A missing or damaged file only leaves more to `measure`.
  void load(const std::filesystem::path& path);
  void save(const std::filesystem::path& path) const;

  /// Gives each pair that the run will meet its score. If some are not known yet, the model runs on
  /// the nodes, and has left them when this returns, so it costs the run no memory.
  void measure(Cluster& cluster, Recipe& recipe);

 private:
  std::map<std::string, double> log_odds_;  // By the checksum of a pair's tokens.
};

}  // namespace troupe::cli
