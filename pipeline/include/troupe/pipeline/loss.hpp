#pragma once

#include <functional>
#include <map>
#include <string>

#include "troupe/pipeline/batch.hpp"

namespace troupe {

/// One microbatch's loss, as a sum and a count. The step divides once, by the counts of all its
/// microbatches, so the result is the batch's mean however unevenly that was split.
struct Loss {
  Tensor sum;
  Operand count = 0;
  /// Further sums, which are reported over the same count: correct answers become an accuracy.
  std::map<std::string, Tensor> metrics;
};

using LossFunction = std::function<Loss(const Batch& output, const Batch& target)>;

/// Call it at the start of `main`. The function runs on the last stage. "cross_entropy", "mse" and
/// "l1" are there already.
void register_loss(const std::string& name, LossFunction loss);

const LossFunction& find_loss(const std::string& name);

}  // namespace troupe
