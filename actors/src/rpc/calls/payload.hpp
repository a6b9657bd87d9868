#pragma once

// A value's way between workers:
//
//   encode ─▶ pack ── Payload ──▶ adopt ─▶ unpack ─▶ decode
//
// References become holds of the receiver's, and in a context tensors pass a `Send` and a `Recv`.

#include "rpc/calls/runtime.hpp"

namespace troupe::rpc {

struct Packing {
  enum class Copy : uint8_t {
    none,    ///< The sender waits until the tensors have left.
    shared,  ///< Tensors that anything else holds, and so might change.
    result,  ///< The same, with the values that a function has returned; see `Snapshots`.
  };

  int receiver = 0;
  std::shared_ptr<ContextState> context;
  const DeviceMap* devices = nullptr;
  Copy copy = Copy::none;
};

/// `parcel` is a live one. The caller announces the payload's references before it sends it.
Payload pack(Runtime& runtime, Parcel parcel, const Packing& packing);
void announce_references(Runtime& runtime, const std::vector<Token>& references, int receiver);

/// Takes up the payload's references, which must be done in the order of arrival.
std::vector<Value::Reference> adopt(Runtime& runtime, const Payload& payload);
Parcel unpack(Payload payload, const std::vector<Value::Reference>& references,
              const std::shared_ptr<ContextState>& context);

/// Enough to check the payload by. Throws if its parts do not agree.
Parcel outline(const Payload& payload);

}  // namespace troupe::rpc
