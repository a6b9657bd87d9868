#pragma once

// What workers send each other about users' actors.

#include "rpc/protocol/messages.hpp"

namespace troupe::rpc {

/// Where an actor's messages go. A plain actor's mailbox has the actor's name. A supervised actor's
/// has a generated one, and outlasts restarts on the same worker.
struct MailboxAddress {
  WorkerId worker = 0;
  std::string mailbox;

  bool operator==(const MailboxAddress&) const = default;
  TROUPE_FIELDS(worker, mailbox)
};

inline std::string supervised_key(Id id) { return fmt::format("#supervised-{}", id); }
inline bool is_supervised_key(std::string_view key) { return key.starts_with("#supervised-"); }

/// One run of an actor, from its constructor to its end.
struct Instance {
  std::string mailbox;
  Id id = 0;

  WorkerId worker() const { return maker_of(id); }
  TROUPE_FIELDS(mailbox, id)
};

struct Ending {
  std::string reason;
  bool is_failure = false;

  TROUPE_FIELDS(reason, is_failure)
};

/// The first argument of the function that starts an actor.
struct ActorStart {
  std::string mailbox;  ///< If it is empty, a name is generated.
  std::optional<Instance> parent;

  // For a supervised actor, whose mailbox is open already.
  int generation = 0;  ///< Counts from 1. The mailbox admits only the latest start.
  int restarts = 0;
  Value saved;

  TROUPE_FIELDS(mailbox, parent, generation, restarts, saved)
};

/// A user's message on its way through a channel; see `Channels`.
struct Deliver {
  enum class Kind : uint8_t { send, ask, stop, kill };

  Id id = 0;  ///< It grows along the channel.
  Id channel = 0;
  std::string mailbox;
  Kind kind = Kind::send;
  std::string type;
  Payload payload;
  int64_t bytes = 0;       ///< What it counts against the channel's window.
  Id broadcast = 0;        ///< If not 0, the payload's tensors come from `Broadcasts`.
  bool is_reused = false;  ///< The sender keeps the tensors, and may send them again.
  DeviceMap way_back;
  CallerScope scope;

  void check() const;

  TROUPE_MESSAGE("rpc.deliver", id, channel, mailbox, kind, type, payload, bytes, broadcast,
                 is_reused, way_back, scope)
};

/// All the channel's messages up to `through` have left the mailbox.
struct Taken {
  Id channel = 0;
  Id through = 0;
  TROUPE_MESSAGE("rpc.taken", channel, through)
};

/// In place of the reply to an `ask`, from the worker of an actor that cannot give one.
struct Unanswered {
  Id call = 0;
  Id channel = 0;
  std::string text;
  bool is_absent = false;  ///< There was no such actor when the message came.
  TROUPE_MESSAGE("rpc.unanswered", call, channel, text, is_absent)
};

/// Skips a message, if it is still in the mailbox.
struct Withdraw {
  std::string mailbox;
  Id message = 0;
  TROUPE_MESSAGE("rpc.withdraw", mailbox, message)
};

/// Travels from a paused actor to those that it waits for, in search of a cycle; see `Mailbox`.
struct CycleProbe {
  Id id = 0;
  std::string origin;  ///< A mailbox on the worker that made the id.
  std::string mailbox;
  bool is_repeated = false;  ///< The origin has been paused for a while.
  TROUPE_MESSAGE("rpc.cycle_probe", id, origin, mailbox, is_repeated)
};

struct EndBroadcast {
  Id broadcast = 0;
  TROUPE_MESSAGE("rpc.end_broadcast", broadcast)
};

}  // namespace troupe::rpc
