#pragma once

// How a value travels between workers:
//
//   encode ─▶ pack ── Payload ──▶ adopt ─▶ unpack ─▶ decode
//
// Remote references become holds of the receiver's. In an autograd context, tensors pass through a
// `Send` and a `Recv`.

#include "rpc/calls/runtime.hpp"

namespace troupe::rpc {

struct Packing {
  /// Which tensors `pack` copies, so that later changes do not affect the message.
  enum class Copy : uint8_t {
    none,    ///< None: the sender waits until the tensors have left.
    shared,  ///< Tensors that anything else holds, and so might change.
    result,  ///< The same, but with the values from when the function returned; see `Snapshots`.
  };

  int receiver = 0;
  std::shared_ptr<ContextState> context;
  const DeviceMap* devices = nullptr;
  Copy copy = Copy::none;
};

/// `parcel` must be encoded with `TensorMode::live`. The caller announces the payload's references
/// before it sends the payload.
Payload pack(Runtime& runtime, Parcel parcel, const Packing& packing);
void announce_references(Runtime& runtime, const std::vector<Token>& references, int receiver);

/// Makes holds for the payload's references. Payloads must be adopted in their order of arrival.
std::vector<Value::Reference> adopt(Runtime& runtime, const Payload& payload);
Parcel unpack(Payload payload, const std::vector<Value::Reference>& references,
              const std::shared_ptr<ContextState>& context);

/// A parcel with null references, which is enough to decode and check the payload. Throws if the
/// payload's parts do not agree.
Parcel outline(const Payload& payload);

}  // namespace troupe::rpc
