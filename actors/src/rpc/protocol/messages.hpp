#pragma once

// What workers send each other about calls, references and contexts.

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

/// One process among those that have had a rank: the rank, plus `max_workers` for each restart. So
/// nothing that was meant for a lost worker reaches its successor.
using WorkerId = int;

inline int rank_of(WorkerId worker) { return worker % max_workers; }
inline WorkerId id_of(const Worker& worker) {
  return worker.rank + max_workers * (worker.restarts % 1024);
}

/// Names a call, a context, an object or anything else, on all workers. 0 names nothing.
using Id = uint64_t;

/// The worker that made an id lies above these bits.
inline constexpr int id_bits = 44;
inline WorkerId maker_of(Id id) { return static_cast<WorkerId>(id >> id_bits); }

struct Member {
  Worker worker;
  NodeId node = 0;  ///< 0 for a rank that no process has had yet.

  WorkerId id() const { return id_of(worker); }
  TROUPE_FIELDS(worker, node)
};

inline std::string describe_loss(const Worker& worker) {
  return worker.state == Worker::State::left
             ? fmt::format("{} has left", worker.name)
             : fmt::format("{} is lost: {}", worker.name, worker.cause);
}

/// Identifies one hold on an object. The first hold has the object's own id.
struct Token {
  WorkerId owner = 0;
  Id object = 0;
  Id hold = 0;

  TROUPE_FIELDS(owner, object, hold)
};

/// A tensor that waits on the sender's GPU for the receiver to copy it; see calls/gpu_loans.hpp.
struct Loan {
  uint32_t tensor = 0;  ///< Its position in the payload, which holds an empty tensor there.
  Shape shape;
  std::string handle;
  /// If set, this loan only tries the route from that GPU, and the payload holds the whole tensor.
  std::optional<int> trial_from;

  TROUPE_FIELDS(tensor, shape, handle, trial_from)
};

/// An encoded value, with all that it needs to mean the same on another worker.
struct Payload {
  std::string body;
  Tensors tensors;
  std::vector<Device> devices;  ///< Where each tensor goes; empty if all stay on the host.
  std::vector<Token> references;
  Id send = 0;                    ///< The id of the sender's `Send`, if it made one.
  std::vector<uint32_t> severed;  ///< Without a `Send`: the tensors whose history stayed behind.
  std::vector<Loan> loans;        ///< If there are any, the last reference keeps their memory.

  TROUPE_FIELDS(body, tensors, devices, references, send, severed, loans)
};

/// From the numbers of one worker's GPUs to those of another's.
using DeviceMap = std::map<int, int>;

/// The part of its `Scope` that a caller passes on.
struct CallerScope {
  Id context = 0;
  int64_t level = 0;
  bool records = true;
  Precision precision = Precision::fp32;
  uint64_t random_key = 0;
  std::vector<uint64_t> ancestors;

  TROUPE_FIELDS(context, level, records, precision, random_key, ancestors)
};

struct Call {
  Id id = 0;
  std::string function;
  Payload arguments;   ///< A `List` and a `Dict`.
  bool keeps = false;  ///< The result stays on the callee, as the object `id`.
  DeviceMap way_back;
  CallerScope scope;

  /// Throws unless the function exists, and the arguments fit it.
  void check() const;

  TROUPE_MESSAGE("rpc.call", id, function, arguments, keeps, way_back, scope)
};

struct Reply {
  Id call = 0;
  std::optional<Failure> failure;
  Payload result;
  bool is_refusal = false;  ///< The callee took in neither the call nor its references.
  Id channel = 0;           ///< From an actor: the reply also stands for a `Taken`.

  void check() const;

  TROUPE_MESSAGE("rpc.reply", call, failure, result, is_refusal, channel)
};

/// Tells the caller that the function has returned a future. That future may depend on later calls,
/// so the caller frees this call's share of the window in `PendingCalls`.
struct Deferred {
  Id call = 0;
  TROUPE_MESSAGE("rpc.deferred", call)
};

/// From a worker whose GPU `to` has read a loan on the lender's GPU `from`.
struct GpuRoute {
  WorkerId receiver = 0;
  int from = 0, to = 0;

  friend auto operator<=>(const GpuRoute&, const GpuRoute&) = default;
  TROUPE_MESSAGE("rpc.gpu_route", receiver, from, to)
};

struct AddHold {
  Token token;
  WorkerId holder = 0;
  TROUPE_MESSAGE("rpc.add_hold", token, holder)
};

struct DropHold {
  Token token;
  TROUPE_MESSAGE("rpc.drop_hold", token)
};

/// To a context's creator, from a worker that the context has reached through a third worker.
struct EnterContext {
  Id context = 0;
  WorkerId worker = 0;
  TROUPE_MESSAGE("rpc.enter_context", context, worker)
};

struct EndContext {
  Id context = 0;
  TROUPE_MESSAGE("rpc.end_context", context)
};

/// A timer may be due.
struct Alarm : LocalMessage {};

/// Work for the agent's thread.
struct AgentTask : LocalMessage {
  std::function<void()> run;
};

/// A stretch of work, or with `is_send` the moment at which a call or a message left.
struct TraceEvent {
  std::string track, name;
  int64_t begin = 0, end = 0;  ///< In nanoseconds of the system's clock.
  Id call = 0;
  bool is_send = false;

  TROUPE_FIELDS(track, name, begin, end, call, is_send)
};

/// To rank 0.
struct TraceBatch {
  WorkerId worker = 0;
  std::vector<TraceEvent> events;
  TROUPE_MESSAGE("rpc.trace", worker, events)
};

}  // namespace troupe::rpc
