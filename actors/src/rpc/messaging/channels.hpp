#pragma once

#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "rpc/calls/payload.hpp"
#include "rpc/messaging/spill_file.hpp"
#include "rpc/protocol/actor_messages.hpp"
#include "troupe/actors/caf/handle.hpp"

namespace troupe::rpc {

/// A user's message as it was when it was sent. Copies share its tensors.
struct PreparedMessage {
  Deliver header;
  Packed packed;
  std::shared_ptr<const Id> broadcast;

  /// Takes the calling thread's scope. Throws if the message is not registered, or is too large.
  static PreparedMessage of(Runtime& runtime, Deliver::Kind kind, detail::EncodedMessage message);
};

/// The sending side of messages to actors. This worker has a channel to each actor that it is
/// sending to:
///
///     post ─▶ queue ─▶ in flight: on the link, or in the mailbox ─▶ Taken
///
/// At most `Options::mailbox_bytes` are in flight, or else one message. The queue holds the rest,
/// and all messages while a supervised actor has no worker. Such an actor's channel follows it by
/// asking its supervisor's `Directory`. Any thread may call it.
class Channels final : public Observer {
 public:
  explicit Channels(Runtime& runtime) : runtime_(&runtime) {}

  /// Never blocks. If the message must wait for room in the mailbox, the result is ready once it
  /// has left the queue. With `may_spill`, a long queue goes on in a file. The message is withdrawn
  /// if `answer` is cancelled, or if either future fails while the message is in the queue.
  std::optional<AnyFuture> post(const ActorHandle& to, PreparedMessage message,
                                std::optional<AnyPromise> answer = {}, bool may_spill = false);
  /// Where the channel to `to` leads at present.
  std::optional<MailboxAddress> address_of(const ActorHandle& to) const;
  /// What `join` waits for.
  std::vector<std::string> awaited() const;
  bool has_messages_at(WorkerId worker) const;

  // For the agent.
  void note_taken(Id channel, Id through);
  /// For a reply that this worker has refused, and whose channel it therefore does not know.
  void note_answered(Id message);
  void note_refusal(Id message, const Failure& failure);

  void on_change(const Worker& worker) override;
  void on_stop() override;

 private:
  struct Spilled {
    std::shared_ptr<SpillFile> file;
    SpillFile::Extent extent;
  };

  struct Queued {
    PreparedMessage message;
    std::optional<AnyPromise> answer, departure;
    std::optional<Spilled> spilled;
    std::exception_ptr error;
  };

  struct InFlight {
    Id id = 0;
    int64_t bytes = 0;
    std::shared_ptr<const Id> broadcast;
    std::vector<Token> references;  ///< Of a `send`; an `ask` has them in `PendingCalls`.
    Deliver::Kind kind = Deliver::Kind::send;
  };

  struct Channel {
    Id id = 0;
    ActorHandle to;
    std::optional<MailboxAddress> address;
    std::list<Queued> queue;
    std::list<InFlight> in_flight;
    int64_t queued_bytes = 0, spilled_bytes = 0, bytes_in_flight = 0;
    std::weak_ptr<SpillFile> spill_file;
    bool is_reading = false;  ///< The first of the queue is coming back from the file.
    Activity::Token token;    ///< While it has messages.
  };

  /// The lock on the channels. Promises are kept, and references dropped, once it is released,
  /// since that may send further messages.
  class Change;

  Channel* find(Id channel);
  Channel& open(const ActorHandle& to, Change& change);
  std::optional<Spilled> spill_if_long(const ActorHandle& to, PreparedMessage& message);
  void withdraw(Id channel, Id message, bool is_cancelled);
  /// Sends what fits, and may close the channel.
  void pump(Channel& channel, Change& change);
  bool is_reachable(const Channel& channel) const;
  void transmit(Channel& channel, Queued& queued);
  void read_back(Id id);
  void follow(Id id, const ActorHandle& to, const std::optional<MailboxAddress>& known);
  void move_to(Id id, WorkerId home, const AnyFuture& located);
  void close(Channel& channel, const std::exception_ptr& error, Change& change);

  Runtime* runtime_;
  mutable std::mutex mutex_;
  std::map<Id, Channel> channels_;
  std::map<ActorHandle, Id> ids_;
  std::set<WorkerId> reported_losses_;
};

}  // namespace troupe::rpc
