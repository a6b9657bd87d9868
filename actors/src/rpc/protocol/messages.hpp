#pragma once

// What workers send each other.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "rpc/protocol/failure.hpp"
#include "troupe/actors/caf/exchange.hpp"
#include "troupe/actors/rpc/group.hpp"
#include "troupe/tensor/precision.hpp"

namespace troupe::rpc {

/// Names a call, a context, an object or anything else, on all workers. 0 names nothing.
using Id = uint64_t;

/// The rank of the worker that made an id lies above these bits.
inline constexpr int id_bits = 48;
inline int maker_of(Id id) { return static_cast<int>(id >> id_bits); }

/// Identifies one hold on an object. The first hold has the object's own id.
struct Token {
  int owner = 0;
  Id object = 0;
  Id hold = 0;

  TROUPE_FIELDS(owner, object, hold)
};

/// An encoded value, with all that it needs to mean the same on another worker.
struct Payload {
  std::string body;
  Tensors tensors;
  std::vector<Device> devices;  ///< Where each tensor goes; empty if all stay on the host.
  std::vector<Token> references;
  Id send = 0;                    ///< The id of the sender's `Send`, if it made one.
  std::vector<uint32_t> severed;  ///< Without a `Send`: the tensors whose history stayed behind.

  TROUPE_FIELDS(body, tensors, devices, references, send, severed)
};

/// From the numbers of one worker's GPUs to those of another's.
using DeviceMap = std::map<int, int>;

// -- Between agents ------------------------------------------------------------------------------

struct Call {
  Id id = 0;
  std::string function;
  Payload arguments;   ///< A `List` and a `Dict`.
  bool keeps = false;  ///< The result stays on the callee, as the object `id`.
  DeviceMap way_back;

  // The caller's `Scope`.
  Id context = 0;
  int64_t level = 0;
  bool records = true;
  Precision precision = Precision::fp32;
  uint64_t random_key = 0;
  std::vector<uint64_t> ancestors;

  /// Throws unless the function exists, and the arguments fit it.
  void check() const;

  TROUPE_MESSAGE("rpc.call", id, function, arguments, keeps, way_back, context, level, records,
                 precision, random_key, ancestors)
};

struct Reply {
  Id call = 0;
  std::optional<Failure> failure;
  Payload result;
  bool is_refusal = false;  ///< The callee took in neither the call nor its references.

  void check() const;

  TROUPE_MESSAGE("rpc.reply", call, failure, result, is_refusal)
};

/// Tells the caller that the function has returned a future. That future may depend on later calls,
/// so the caller frees this call's share of the window in `PendingCalls`.
struct Deferred {
  Id call = 0;
  TROUPE_MESSAGE("rpc.deferred", call)
};

struct AddHold {
  Token token;
  int holder = 0;
  TROUPE_MESSAGE("rpc.add_hold", token, holder)
};

struct DropHold {
  Token token;
  TROUPE_MESSAGE("rpc.drop_hold", token)
};

/// To a context's creator, from a worker that the context has reached through a third worker.
struct EnterContext {
  Id context = 0;
  int worker = 0;
  TROUPE_MESSAGE("rpc.enter_context", context, worker)
};

struct EndContext {
  Id context = 0;
  TROUPE_MESSAGE("rpc.end_context", context)
};

/// Some call's deadline may have passed.
struct Alarm : LocalMessage {};

// -- Between the threads that call `init`, `barrier` and `join` ----------------------------------

struct Member {
  Worker worker;
  NodeId node = 0;
  TROUPE_FIELDS(worker, node)
};

inline std::string describe_loss(const Worker& worker, std::string_view cause) {
  return fmt::format("{} is lost: {}", worker.name, cause);
}

/// To rank 0.
struct Enlist {
  Member member;
  int world_size = 0;
  TROUPE_MESSAGE("rpc.enlist", member, world_size)
};

/// Rank 0's answer to `Enlist`.
struct Roster {
  std::vector<Member> members;  ///< By rank; empty if there is an `objection`.
  std::string objection;
  bool is_late =
      false;  ///< The objection is that workers are missing, rather than a wrong setting.
  TROUPE_MESSAGE("rpc.roster", members, objection, is_late)
};

/// From each worker to each other one, once per round.
struct Report {
  enum class Stage : uint8_t { barrier, joining, leaving };

  int rank = 0;
  Stage stage = Stage::barrier;
  int64_t work = 0;  ///< How much work the sender has begun so far.
  TROUPE_MESSAGE("rpc.report", rank, stage, work)
};

}  // namespace troupe::rpc
