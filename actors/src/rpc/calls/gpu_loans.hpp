#pragma once

// A large GPU tensor in a call or its result need not pass through host memory. The sender leaves a
// copy on its GPU, and the receiver copies that to its own. The message holds a remote reference to
// the copy, which is therefore freed once the receiver has read it, dropped it or died.
//
// Only the receiver can tell whether its GPU reaches the sender's. So the first such tensor on each
// route travels through the host, with a small loan beside it that the receiver tries to read.

#include "rpc/calls/runtime.hpp"

namespace troupe::rpc {

/// Makes the loans of one payload.
class Lender {
 public:
  Lender(Runtime& runtime, WorkerId receiver, const DeviceMap* devices)
      : runtime_(&runtime), receiver_(receiver), devices_(devices) {}

  /// `x` is the payload's tensor at `position`. Returns false if it must go through the host.
  bool lend(Payload& payload, uint32_t position, const Tensor& x);
  /// The reference that keeps the loans' memory.
  Value::Reference finish();

 private:
  Runtime* runtime_;
  WorkerId receiver_;
  const DeviceMap* devices_;
  Tensors memory_;
};

/// Copies the lent tensors to their devices. `hold` is the payload's last reference.
void collect_loans(Payload& payload, const Hold& hold);

/// Where a tensor on `device` arrives.
Device destination(Device device, const DeviceMap* map);

}  // namespace troupe::rpc
