#include "troupe/actors/caf/actor_group.hpp"

#include "rpc/actors/sending.hpp"
#include "rpc/messaging/broadcasts.hpp"

namespace troupe::rpc {
namespace {

/// One message for each of `count` actors.
std::vector<PreparedMessage> prepare_copies(Runtime& runtime, Deliver::Kind kind,
                                            const detail::EncodedMessage& message, size_t count) {
  // Below this, a copy for each actor costs less than the round trips of a broadcast.
  constexpr int64_t smallest_broadcast = 64 << 10;
  std::vector<PreparedMessage> copies;
  if (count == 0) return copies;
  copies.push_back(PreparedMessage::of(runtime, kind, message));
  if (copies.front().packed.send) {
    // Each actor's gradients come back by a `Send` of their own.
    while (copies.size() < count) copies.push_back(PreparedMessage::of(runtime, kind, message));
    return copies;
  }

  PreparedMessage first = std::move(copies.front());
  Payload& payload = first.packed.payload;
  first.header.is_reused = true;
  if (count > 1 && first.header.bytes - std::ssize(payload.body) >= smallest_broadcast) {
    first.broadcast = runtime.broadcasts->begin(std::exchange(payload.tensors, {}));
    first.header.broadcast = *first.broadcast;
  }
  copies.assign(count, first);
  for (size_t i = 0; i < count; ++i)
    copies[i].header.scope.random_key = random_key({first.header.scope.random_key, i});
  return copies;
}

}  // namespace

void ActorGroup::post(const detail::EncodedMessage& message) const {
  const auto sender = runtime();
  auto copies = prepare_copies(*sender, Deliver::Kind::send, message, size());
  for (size_t i = 0; i < size(); ++i) send_message(*sender, members[i], std::move(copies[i]));
}

std::vector<AnyFuture> ActorGroup::post(const detail::EncodedMessage& message,
                                        const AskOptions& options) const {
  const auto sender = runtime();
  auto copies = prepare_copies(*sender, Deliver::Kind::ask, message, size());
  std::vector<AnyFuture> answers;
  answers.reserve(size());
  for (size_t i = 0; i < size(); ++i)
    answers.push_back(ask_actor(*sender, members[i], std::move(copies[i]), options));
  return answers;
}

void ActorGroup::stop() const {
  for (const ActorHandle& member : members) member.stop();
}

Future<ActorGroup> detail::group_of(const std::vector<Future<ActorHandle>>& spawns) {
  return Future<void>(settled({spawns.begin(), spawns.end()})).then([spawns] {
    ActorGroup started;
    for (const Future<ActorHandle>& spawn : spawns) {
      if (!spawn.error()) started.members.push_back(spawn.wait());
    }
    if (started.size() < spawns.size()) started.stop();
    return ActorGroup{wait_all(spawns)};
  });
}

}  // namespace troupe::rpc
