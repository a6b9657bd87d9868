#pragma once

// How a value travels between workers:
//
//   encode ─▶ pack ─▶ address ── Payload ──▶ adopt ─▶ unpack ─▶ decode
//
// Remote references become holds of the receiver's. In an autograd context, tensors pass through a
// `Send` and a `Recv`.

#include "rpc/calls/gpu_loans.hpp"
#include "rpc/calls/runtime.hpp"

namespace troupe::rpc {

/// Which tensors `pack` copies, so that later changes do not affect the message.
enum class Copying : uint8_t {
  none,    ///< None: they cannot change until they have left the process.
  shared,  ///< Tensors that anything else holds, and so might change.
  result,  ///< The same, but with the values from when the function returned; see `Snapshots`.
};

/// A value as it was when it was sent, for a receiver that need not be known yet.
struct Packed {
  Payload payload;
  std::vector<Value::Reference> references;
  std::shared_ptr<ContextState> context;
  std::shared_ptr<Send> send;  ///< Null unless the context records the message.
};

/// `parcel` must be encoded with `TensorMode::live`. Without a lender, GPU tensors go through the
/// host.
Packed pack(Parcel parcel, std::shared_ptr<ContextState> context, Copying copying,
            std::optional<Lender> lender = {});
/// Takes the payload out of `packed`, which must be kept until that is sent. The caller announces
/// the payload's references first.
Payload address(Runtime& runtime, Packed& packed, WorkerId receiver, const DeviceMap* devices);
void announce_references(Runtime& runtime, const std::vector<Token>& references, WorkerId receiver);
DeviceMap inverse(const DeviceMap* map);

/// Makes holds for the payload's references. Payloads must be adopted in their order of arrival.
std::vector<Value::Reference> adopt(Runtime& runtime, const Payload& payload);
Parcel unpack(Payload payload, const std::vector<Value::Reference>& references,
              const std::shared_ptr<ContextState>& context);

/// A parcel with null references, which is enough to decode and check the payload. Throws if the
/// payload's parts do not agree.
Parcel outline(const Payload& payload);

}  // namespace troupe::rpc
