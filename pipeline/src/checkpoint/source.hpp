#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>

#include "checkpoint/folder.hpp"
#include "protocol/job.hpp"

namespace troupe::pipeline {

/// `tensor`, but once it has been read, reading any other values is an `Error`. Its rows must be
/// read in order.
LazyTensor pinned(const std::string& name, const LazyTensor& tensor);

/// The weights that a pipe was given to start with. The pipe keeps no copy, but reads them again
/// when it needs them, and checks them. If the source has a name, checkpoints refer to its frozen
/// weights and do not hold them.
class WeightSource {
 public:
  WeightSource(std::string name, const Weights& given, const Inventory& inventory);

  const std::string& name() const { return name_; }
  /// Those that the model has, each pinned.
  const std::shared_ptr<const Weights>& weights() const { return weights_; }
  /// The weights that checkpoints refer to, at the start of the pipe.
  const std::set<std::string>& sourced() const { return sourced_; }
  /// The frozen weights that the run takes from here.
  const std::set<std::string>& frozen() const { return frozen_; }
  /// Reads all of those, so that each has its checksum. Throws a `ChangedSource` for one that
  /// differs from the resumed checkpoint's.
  void check_frozen() const;
  /// Of a weight that has been read, or that the resumed checkpoint refers to. Any thread may call
  /// it.
  std::string checksum(const std::string& weight) const;

  /// Pins the weights that `checkpoint` refers to, and throws a `ChangedSource` if one is missing.
  /// A frozen weight that it holds stays in `sourced` only if the source has the same values.
  void resume(const Checkpoint& checkpoint);

  struct Pin;

 private:
  std::string name_;
  std::shared_ptr<const Weights> weights_;
  std::map<std::string, std::shared_ptr<Pin>> pins_;
  std::set<std::string> sourced_, frozen_;
};

}  // namespace troupe::pipeline
