#pragma once

// The order in which tensors move between GPUs.
//
// A send holds up its stream until the peer receives, and nothing is buffered. So all the transfers
// of a pass get one order, that in which a simulation of the schedule produces them, and each stage
// does its own in that order, on a stream that does nothing else. The first transfer that is not
// done then has both its ends waiting for it, and depends only on transfers that are done.
//
// Communicators that share a GPU can hang unless all ranks launch them in one order. So the sums
// over replicas are part of the same order, which for a step is:
//
//     the passes' transfers, the layers' sums, the tied gradients, the tied weights' sum

#include <compare>
#include <vector>

#include "protocol/job.hpp"

namespace troupe::pipeline {

/// What one message carries from one stage to another.
struct Transfer {
  enum class Kind : uint8_t { activations, gradients, tied_gradient, replica_sum };

  Kind kind = Kind::activations;
  uint64_t pass = 0;  ///< 0 for a tied gradient.
  int subject = 0;    ///< The wire, the tied tensor, or the number of the sum.
  int part = 0;       ///< The microbatch, or the use of the tied tensor.
  int from = 0, to = 0;

  friend auto operator<=>(const Transfer&, const Transfer&) = default;
  TROUPE_FIELDS(kind, pass, subject, part, from, to)
};

/// Those between different GPUs, in order.
std::vector<Transfer> pass_transfers(const Job& job, const Wiring& wiring, const Pass& pass,
                                     const Schedule& schedule);
std::vector<Transfer> tie_transfers(const Job& job);

/// Those that `stage` sends or receives.
std::vector<Transfer> transfers_of(int stage, std::vector<Transfer> all);

}  // namespace troupe::pipeline
