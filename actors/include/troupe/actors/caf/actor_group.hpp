#pragma once

// Many actors as one:
//
//     const rpc::ActorGroup shards = rpc::spawn_group<Shard>("shard").wait();
//     shards.broadcast(SetWeights{model.weights()});
//     const Tensor total = shards.reduce<Tensor>(Gradient{}, std::plus()).wait();
//
//     const rpc::ActorPool pool(shards);
//     const Tensor y = pool.ask<Tensor>(Predict{x}).wait();

#include <memory>
#include <numeric>
#include <vector>

#include "troupe/actors/caf/actor.hpp"

namespace troupe::rpc {

/// A list of actors. It may be sent anywhere, and any thread may use it.
///
/// When all get the same message, its tensors leave the sender once, and the members' workers pass
/// them on among themselves. The message keeps its place among those that each member is sent.
/// A future of several answers waits for them all, and then fails with the first error.
struct ActorGroup {
  std::vector<ActorHandle> members;

  size_t size() const { return members.size(); }
  const ActorHandle& operator[](size_t index) const { return members.at(index); }

  /// `send` to each member.
  template <Message T>
  void broadcast(const T& message) const {
    post(detail::EncodedMessage::of(message));
  }

  /// `ask` of each member, with a future for each.
  template <class Answer = void, Message T>
  std::vector<Future<Answer>> ask_each(const T& message, const AskOptions& options = {}) const {
    std::vector<Future<Answer>> answers;
    for (const AnyFuture& answer : post(detail::EncodedMessage::of(message), options))
      answers.emplace_back(answer);
    return answers;
  }

  /// A future of all the answers, in the members' order.
  template <class Answer = void, Message T>
  auto gather(const T& message, const AskOptions& options = {}) const {
    return all_of(ask_each<Answer>(message, options));
  }

  /// Like `gather`, with a message for each member. Throws an `InputError` if the counts differ.
  template <class Answer = void, Message T>
  auto scatter(const std::vector<T>& messages, const AskOptions& options = {}) const {
    if (messages.size() != size())
      throw InputError("scatter: {} messages do not fit {} actors", messages.size(), size());
    std::vector<Future<Answer>> answers;
    answers.reserve(size());
    for (size_t i = 0; i < size(); ++i)
      answers.push_back(members[i].ask<Answer>(messages[i], options));
    return all_of(answers);
  }

  /// Folds the answers with `combine`, in the members' order, so a sum always has the same bits.
  template <class Answer, Message T, class Combine>
  Future<Answer> reduce(const T& message, Combine combine, const AskOptions& options = {}) const {
    if (members.empty()) throw InputError("reduce: the group has no actors");
    const auto answers = gather<Answer>(message, options);
    const Future<Answer> result = answers.then([combine](const std::vector<Answer>& all) -> Answer {
      return std::accumulate(all.begin() + 1, all.end(), all.front(), combine);
    });
    result.pass_failure_to(answers);
    return result;
  }

  void stop() const;

  TROUPE_FIELDS(members)

 private:
  template <class Answer>
  static auto all_of(const std::vector<Future<Answer>>& answers) {
    auto all = when_all(answers);
    for (const Future<Answer>& answer : answers) all.pass_failure_to(answer);
    return all;
  }

  void post(const detail::EncodedMessage& message) const;
  std::vector<AnyFuture> post(const detail::EncodedMessage& message,
                              const AskOptions& options) const;
};

namespace detail {
Future<ActorGroup> group_of(const std::vector<Future<ActorHandle>>& spawns);
}

/// Starts an actor called `name` on each worker that is up, in the order of their ranks. If any
/// fails to start, the others are stopped.
template <std::derived_from<Actor> A, class... Args>
  requires std::constructible_from<A, caf::actor_config&, const Args&...>
Future<ActorGroup> spawn_group(const std::string& name, const Args&... given) {
  std::vector<Future<ActorHandle>> spawns;
  for (const Worker& worker : live_workers()) spawns.push_back(spawn<A>(worker, name, given...));
  return detail::group_of(spawns);
}

struct PoolSettings {
  /// How many unanswered messages a member may have. With 2, its next message travels while it
  /// works; with 1, no message ever waits behind a slow one.
  int in_flight = 1;
  /// As `AskOptions::retries`. The next attempt goes to whichever member is free.
  int retries = 3;
};

/// Gives each message to the member with the fewest unanswered ones. Messages wait in the pool, in
/// order, while all members are busy, and hold their sender back as a mailbox does. A member that
/// has ended for good is left out. Copies are the same pool, and any thread may use them.
class ActorPool {
 public:
  explicit ActorPool(ActorGroup group, const PoolSettings& settings = {});

  template <class Answer = void, Message T>
  Future<Answer> ask(const T& message, std::optional<Duration> timeout = {}) const {
    return Future<Answer>(post(detail::EncodedMessage::of(message), timeout));
  }

 private:
  class State;
  AnyFuture post(detail::EncodedMessage message, std::optional<Duration> timeout) const;

  std::shared_ptr<State> state_;
};

}  // namespace troupe::rpc
