#include "rpc/messaging/channels.hpp"

#include <algorithm>

#include "node/endpoint.hpp"
#include "rpc/calls/calling.hpp"
#include "rpc/protocol/hold.hpp"

namespace troupe::rpc {
namespace {

std::exception_ptr lost_with_worker(const Mail& mail, const ActorHandle& actor, WorkerId worker) {
  return std::make_exception_ptr(
      NodeError("the message for the actor '{}' failed: {}", actor.name, mail.loss_of(worker)));
}

/// What the sender is told when the directory on `home` cannot say where an actor is.
std::exception_ptr unlocatable(const Mail& mail, const ActorHandle& actor, WorkerId home,
                               const std::exception_ptr& error) try {
  std::rethrow_exception(error);
} catch (const RemoteError& absent) {
  return std::make_exception_ptr(InputError(absent.origin().text));
} catch (...) {
  return lost_with_worker(mail, actor, home);
}

}  // namespace

PreparedMessage PreparedMessage::of(Runtime& runtime, Deliver::Kind kind,
                                    detail::EncodedMessage message) {
  Scope scope = Scope::branch();
  if (scope.context && scope.context->has_ended()) scope.context = nullptr;
  Deliver header{.kind = kind,
                 .type = std::string(message.type),
                 .bytes = runtime.check_limits(message.parcel) + PendingCalls::bytes_per_call,
                 .scope = scope.passed_on()};
  Packed packed = pack(std::move(message.parcel), scope.context, Copying::shared);
  // These throw now, or a `send` would fail unseen.
  if (actors::decoders().find_if_any(header.type) == nullptr) {
    throw InputError("the message '{}' is not registered; pass its type to register_messages",
                     header.type);
  }
  for (const Value::Reference& reference : packed.references) reference->runtime();
  return {std::move(header), std::move(packed)};
}

void Deliver::check() const {
  if (broadcast == 0 && !payload.tensors.empty()) outline(payload);
}

class Channels::Change {
 public:
  explicit Change(Channels& channels) : lock_(channels.mutex_) {}
  Change(const Change&) = delete;
  Change& operator=(const Change&) = delete;

  ~Change() {
    lock_.unlock();
    for (const Queued& queued : departed) {
      if (queued.error && queued.answer) queued.answer->fail(queued.error);
      if (queued.departure) queued.departure->set({});
    }
    for (const auto& task : tasks) task();
  }

  void dequeue(Channel& channel, std::list<Queued>::iterator queued) {
    channel.queued_bytes -= queued->message.header.bytes;
    if (queued->spilled) channel.spilled_bytes -= queued->message.header.bytes;
    departed.splice(departed.end(), channel.queue, queued);
  }

  void land(Channel& channel, std::list<InFlight>::iterator message) {
    channel.bytes_in_flight -= message->bytes;
    landed.splice(landed.end(), channel.in_flight, message);
  }

  void land_all(Channel& channel) {
    while (!channel.in_flight.empty()) land(channel, channel.in_flight.begin());
  }

  /// The messages in flight are lost with their worker, except that a stop is sent again.
  void lose_all(Channel& channel) {
    const auto stop = std::ranges::find(channel.in_flight, Deliver::Kind::stop, &InFlight::kind);
    if (stop != channel.in_flight.end()) {
      channel.queue.push_front({{{.id = stop->id, .channel = channel.id, .kind = stop->kind}}});
    }
    land_all(channel);
  }

  std::vector<Activity::Token> tokens;  // First, so that they are dropped last.
  std::list<Queued> departed;
  std::list<InFlight> landed;
  std::vector<std::function<void()>> tasks;

 private:
  std::unique_lock<std::mutex> lock_;
};

std::optional<AnyFuture> Channels::post(const ActorHandle& to, PreparedMessage message,
                                        std::optional<AnyPromise> answer, bool may_spill) {
  std::optional<Spilled> spilled = may_spill ? spill_if_long(to, message) : std::nullopt;
  const bool is_kill = message.header.kind == Deliver::Kind::kill;
  const int64_t bytes = message.header.bytes;
  std::optional<AnyFuture> room;
  Id channel_id = 0;
  Id id = 0;
  {
    Change change(*this);
    Channel& channel = open(to, change);
    channel_id = message.header.channel = channel.id;
    id = message.header.id = runtime_->mail.new_id();
    if (!message.header.type.empty()) runtime_->tracer.note_send(message.header.type, id);
    const int64_t ahead = channel.queued_bytes + channel.bytes_in_flight;
    channel.queued_bytes += bytes;
    if (spilled) channel.spilled_bytes += bytes;
    Queued& queued = *channel.queue.insert(is_kill ? channel.queue.begin() : channel.queue.end(),
                                           {std::move(message), answer, {}, std::move(spilled)});
    if (!is_kill && ahead > 0 && ahead + bytes > runtime_->options.mailbox_bytes)
      room = queued.departure.emplace().future();
    pump(channel, change);
  }

  const auto withdraw_on_failure = [&](const AnyFuture& future) {
    future.observe([worker = runtime_->weak_from_this(), channel_id, id](const AnyFuture& done) {
      if (const auto kept = done.has_failed() ? worker.lock() : nullptr)
        kept->channels->withdraw(channel_id, id, done.is_cancelled());
    });
  };
  if (answer) withdraw_on_failure(answer->future());
  if (room) withdraw_on_failure(*room);
  return room;
}

Channels::Channel* Channels::find(Id channel) {
  const auto found = channels_.find(channel);
  return found == channels_.end() ? nullptr : &found->second;
}

Channels::Channel& Channels::open(const ActorHandle& to, Change& change) {
  if (const auto found = ids_.find(to); found != ids_.end()) return channels_.at(found->second);
  const WorkerId worker = runtime_->mail.resolve(to.worker);
  const Id id = ids_[to] = runtime_->mail.new_id();
  Channel& channel = channels_[id] = {id, to};
  if (to.is_supervised) {
    change.tasks.emplace_back([this, id, to] { follow(id, to, std::nullopt); });
  } else {
    channel.address = {worker, to.name};
  }
  return channel;
}

std::optional<Channels::Spilled> Channels::spill_if_long(const ActorHandle& to,
                                                         PreparedMessage& message) {
  // Of a smaller message, most would stay in memory anyway.
  constexpr int64_t smallest = PendingCalls::bytes_per_call + 512;
  const Deliver& header = message.header;
  if (header.bytes < smallest || header.is_reused) return std::nullopt;
  std::shared_ptr<SpillFile> file;
  {
    const std::scoped_lock lock(mutex_);
    const auto found = ids_.find(to);
    if (found == ids_.end()) return std::nullopt;
    Channel& channel = channels_.at(found->second);
    const int64_t in_memory = channel.queued_bytes - channel.spilled_bytes;
    if (in_memory < runtime_->options.mailbox_bytes / 4) return std::nullopt;
    file = channel.spill_file.lock();
    if (!file)
      channel.spill_file = file = std::make_shared<SpillFile>(runtime_->options.spill_folder);
  }
  return Spilled{file, file->write(message.packed.payload)};
}

void Channels::withdraw(Id channel, Id message, bool is_cancelled) {
  std::optional<PendingCalls::Entry> call;
  Change change(*this);
  call = runtime_->calls.take(message);  // Under the lock, or the message might leave just after.
  Channel* open = find(channel);
  if (open == nullptr) return;
  const auto queued = std::ranges::find(open->queue, message,
                                        [](const Queued& each) { return each.message.header.id; });
  if (queued != open->queue.end()) {
    change.dequeue(*open, queued);
    pump(*open, change);
  } else if (is_cancelled && open->address) {
    runtime_->mail.send(open->address->worker, Withdraw{open->address->mailbox, message});
  }
}

// A supervised actor's messages wait for its next worker while the present one leaves.
bool Channels::is_reachable(const Channel& channel) const {
  if (!channel.address) return false;
  const WorkerId worker = channel.address->worker;
  const Worker::State state = runtime_->mail.state_of(worker);
  const bool is_moving = channel.to.is_supervised && worker != runtime_->mail.self();
  return state == Worker::State::up || (state == Worker::State::leaving && !is_moving);
}

void Channels::pump(Channel& channel, Change& change) {
  if (!channel.token) channel.token = runtime_->activity->begin();
  while (!channel.queue.empty() && is_reachable(channel)) {
    Queued& next = channel.queue.front();
    const Deliver& header = next.message.header;
    if (header.kind != Deliver::Kind::kill && !channel.in_flight.empty() &&
        channel.bytes_in_flight + header.bytes > runtime_->options.mailbox_bytes) {
      break;
    }
    if (next.spilled) {
      if (std::exchange(channel.is_reading, true)) break;
      runtime_->executor.run(Executor::at_once,
                             [worker = runtime_->shared_from_this(), id = channel.id] {
                               worker->channels->read_back(id);
                             });
      break;
    }
    change.dequeue(channel, channel.queue.begin());
    if (!next.error) transmit(channel, next);
  }

  if (!channel.to.is_supervised && !runtime_->mail.is_live(channel.address->worker)) {
    close(channel, lost_with_worker(runtime_->mail, channel.to, channel.address->worker), change);
  } else if (channel.queue.empty() && channel.in_flight.empty()) {
    change.tokens.push_back(std::move(channel.token));
    if (!channel.to.is_supervised) close(channel, nullptr, change);
  }
}

void Channels::transmit(Channel& channel, Queued& queued) try {
  const auto& [worker, mailbox] = *channel.address;
  Packed& packed = queued.message.packed;
  Deliver message = std::move(queued.message.header);
  const Id id = message.id;
  const DeviceMap* devices = runtime_->device_map_for(worker);
  message.mailbox = mailbox;
  message.payload = address(*runtime_, packed, worker, devices);
  message.way_back = inverse(devices);
  const std::vector<Token>& references = message.payload.references;

  if (queued.answer) {
    queued.error = runtime_->calls.add(
        id,
        {.token = runtime_->activity->begin(),
         .promise = *queued.answer,
         .callee = worker,
         .description = fmt::format("the actor '{}' with '{}'", channel.to.name, message.type),
         .context = packed.context,
         .references = references},
        false);
    if (queued.error) return;
  }
  if (message.kind != Deliver::Kind::kill) {
    channel.in_flight.push_back({id, message.bytes, queued.message.broadcast,
                                 queued.answer ? std::vector<Token>() : references, message.kind});
    channel.bytes_in_flight += message.bytes;
  }
  announce_references(*runtime_, references, worker);
  runtime_->mail.send(worker, std::move(message), id);
  if (packed.context) runtime_->contexts.note_member(packed.context->id(), worker);
} catch (const Error&) {
  queued.error = std::current_exception();  // RPC has ended since the message was posted.
}

void Channels::read_back(Id id) {
  const auto first_spilled = [](Channel& channel) {
    return std::ranges::find_if(channel.queue,
                                [](const Queued& each) { return each.spilled.has_value(); });
  };
  Spilled spilled;
  Id message = 0;
  {
    Change change(*this);
    Channel* channel = find(id);
    if (channel == nullptr) return;
    if (const auto queued = first_spilled(*channel); queued != channel->queue.end()) {
      spilled = *queued->spilled;
      message = queued->message.header.id;
    }
  }
  Payload payload;
  std::exception_ptr error;
  try {
    if (message != 0) spilled.file->read(spilled.extent, payload);
  } catch (...) {
    error = std::current_exception();
    runtime_->log("a message to an actor is lost: " + current_error());
  }

  Change change(*this);
  Channel* channel = find(id);
  if (channel == nullptr) return;
  channel->is_reading = false;
  // The message may have been withdrawn meanwhile.
  if (const auto queued = first_spilled(*channel);
      queued != channel->queue.end() && queued->message.header.id == message) {
    queued->message.packed.payload.body = std::move(payload.body);
    queued->message.packed.payload.tensors = std::move(payload.tensors);
    queued->error = error;
    queued->spilled.reset();
    channel->spilled_bytes -= queued->message.header.bytes;
  }
  pump(*channel, change);
}

void Channels::note_taken(Id channel, Id through) {
  Change change(*this);
  Channel* open = find(channel);
  if (open == nullptr) return;
  while (!open->in_flight.empty() && open->in_flight.front().id <= through)
    change.land(*open, open->in_flight.begin());
  pump(*open, change);
}

void Channels::note_answered(Id message) {
  std::unique_lock lock(mutex_);
  const auto channel = std::ranges::find_if(channels_, [message](const auto& entry) {
    return std::ranges::count(entry.second.in_flight, message, &InFlight::id) > 0;
  });
  const Id id = channel == channels_.end() ? 0 : channel->first;
  lock.unlock();
  note_taken(id, message);
}

void Channels::note_refusal(Id message, const Failure& failure) {
  Change change(*this);
  for (auto& [id, channel] : channels_) {
    const auto refused = std::ranges::find(channel.in_flight, message, &InFlight::id);
    if (refused == channel.in_flight.end()) continue;
    if (refused->kind == Deliver::Kind::send) {
      runtime_->log(fmt::format("a message to the actor '{}' was refused: {}", channel.to.name,
                                failure.origin.text));
    }
    for (const Token& token : refused->references) {
      if (token.owner != channel.address->worker)
        change.tasks.emplace_back([this, token] { Hold::drop(*runtime_, token); });
    }
    change.land(channel, refused);
    pump(channel, change);
    return;
  }
}

// One request is always out, and is answered when the actor moves or ends.
void Channels::follow(Id id, const ActorHandle& to, const std::optional<MailboxAddress>& known) {
  const WorkerId home = runtime_->mail.resolve(to.worker);
  request(*runtime_, home, {"troupe.actor.locate", {to.name, known}},
          {.is_internal = true, .is_standing = true})
      .on_ready([this, id, home](const AnyFuture& located) { move_to(id, home, located); });
}

void Channels::move_to(Id id, WorkerId home, const AnyFuture& located) {
  Change change(*this);
  Channel* channel = find(id);
  if (channel == nullptr) return;
  if (located.error()) {
    close(*channel, unlocatable(runtime_->mail, channel->to, home, located.error()), change);
    return;
  }
  channel->address = Future<MailboxAddress>(located).wait();
  change.lose_all(*channel);
  change.tasks.emplace_back(
      [this, id, to = channel->to, known = channel->address] { follow(id, to, known); });
  pump(*channel, change);
}

void Channels::close(Channel& channel, const std::exception_ptr& error, Change& change) {
  const auto is_send = [](const Queued& each) {
    return each.message.header.kind == Deliver::Kind::send;
  };
  if (error && !channel.to.is_supervised &&
      (std::ranges::any_of(channel.queue, is_send) ||
       std::ranges::count(channel.in_flight, Deliver::Kind::send, &InFlight::kind) > 0) &&
      reported_losses_.insert(channel.address->worker).second) {
    runtime_->log(fmt::format("messages to the actor '{}', and to any other there, are dropped: {}",
                              channel.to.name, runtime_->mail.loss_of(channel.address->worker)));
  }
  while (!channel.queue.empty()) {
    channel.queue.front().error = error;
    change.dequeue(channel, channel.queue.begin());
  }
  change.land_all(channel);
  if (channel.token) change.tokens.push_back(std::move(channel.token));
  ids_.erase(channel.to);
  channels_.erase(channels_.find(channel.id));
}

void Channels::on_change(const Worker& worker) {
  if (worker.is_live()) return;
  Change change(*this);
  for (auto next = channels_.begin(); next != channels_.end();) {
    Channel& channel = (next++)->second;
    if (!channel.address || channel.address->worker != id_of(worker)) continue;
    if (channel.to.is_supervised) change.lose_all(channel);
    pump(channel, change);
  }
}

void Channels::on_stop() {
  const auto error = std::make_exception_ptr(NodeError("RPC has ended on this worker"));
  Change change(*this);
  while (!channels_.empty()) close(channels_.begin()->second, error, change);
}

std::optional<MailboxAddress> Channels::address_of(const ActorHandle& to) const {
  const std::scoped_lock lock(mutex_);
  const auto found = ids_.find(to);
  return found == ids_.end() ? std::nullopt : channels_.at(found->second).address;
}

bool Channels::has_messages_at(WorkerId worker) const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(channels_, [worker](const auto& entry) {
    return !entry.second.in_flight.empty() && entry.second.address->worker == worker;
  });
}

std::vector<std::string> Channels::awaited() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> descriptions;
  for (const auto& [id, channel] : channels_) {
    if (!channel.token) continue;
    const size_t count = channel.queue.size() + channel.in_flight.size();
    descriptions.push_back(fmt::format("the actor '{}' to take {} message{}", channel.to.name,
                                       count, count == 1 ? "" : "s"));
  }
  return descriptions;
}

}  // namespace troupe::rpc
