#pragma once

#include <memory>

#include "protocol/messages.hpp"
#include "transfer/gpu_links.hpp"

namespace troupe::pipeline {

/// Sums and gathers values among the replicas of one stage.
///
/// All members make the same calls in the same order, each from one thread at a time. A call blocks
/// until the others have made it too. If its `epoch` is aborted first, it throws an `Error`.
class Collective {
 public:
  Collective() = default;
  Collective(const Collective&) = delete;
  Collective& operator=(const Collective&) = delete;
  virtual ~Collective() = default;

  /// Replaces each tensor by its sum over the members. The bits are the same for all of them, and
  /// do not depend on which tensors are summed in one call.
  virtual void all_reduce(uint64_t epoch, const Tensors& tensors) = 0;
  /// Every member's value, by replica.
  virtual std::vector<Parcel> all_gather(uint64_t epoch, Parcel own) = 0;
  /// Any thread may call it.
  virtual void abort_before(uint64_t epoch) = 0;
  /// If so, `all_reduce` belongs on the link stream; see protocol/transfer_order.hpp.
  virtual bool uses_communicator() const { return false; }
};

/// NCCL if it links the GPUs of all replicas of `stage`, peer copies if those GPUs are in one
/// process, and otherwise a ring of actors.
std::unique_ptr<Collective> make_collective(Exchange& exchange, const Job& job, int stage,
                                            GpuLinks& links);

}  // namespace troupe::pipeline
