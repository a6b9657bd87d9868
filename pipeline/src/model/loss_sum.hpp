#pragma once

#include "troupe/pipeline/pipe.hpp"

namespace troupe::pipeline {

/// Adds up microbatches' losses, in the order given.
class LossSum {
 public:
  /// What the last stage sends: the sum, the count, and then each metric's name and sum.
  static Batch pack(const Loss& loss);

  void add(const Batch& packed);
  double count() const { return sums_.count; }
  Score score() const;

 private:
  Score sums_;
};

}  // namespace troupe::pipeline
