#include <algorithm>
#include <list>

#include "rpc/actors/sending.hpp"
#include "troupe/actors/caf/actor_group.hpp"

namespace troupe::rpc {

class ActorPool::State : public std::enable_shared_from_this<State> {
 public:
  struct Job {
    PreparedMessage message;
    AnyPromise answer;
    int retries = 0;
    std::optional<AnyPromise> room;  ///< If it came when the queue was full.
  };

  State(ActorGroup actors, const PoolSettings& pool_settings)
      : group(std::move(actors)), settings(pool_settings) {
    for (const ActorHandle& actor : group.members) members_.push_back({actor});
  }

  /// As `Channels::post`.
  std::optional<AnyFuture> add(Job job) {
    std::unique_lock lock(mutex_);
    queued_bytes_ += job.message.header.bytes;
    std::optional<AnyFuture> room;
    if (!queue_.empty() && queued_bytes_ > worker->options.mailbox_bytes)
      room = first_settled({job.room.emplace().future(), job.answer.future()});
    queue_.push_back(std::move(job));
    dispatch(lock);
    return room;
  }

  const ActorGroup group;
  const PoolSettings settings;
  const std::shared_ptr<Runtime> worker = runtime();

 private:
  struct Slot {
    ActorHandle actor;
    int load = 0;
    uint64_t last_turn = 0;  ///< Members with equal loads take turns.
    bool has_ended = false;
  };

  void dispatch(std::unique_lock<std::mutex>& lock) {
    while (!queue_.empty()) {
      Slot& member = *std::ranges::min_element(members_, {}, [](const Slot& each) {
        return std::tuple(each.has_ended, each.load, each.last_turn);
      });
      if (!member.has_ended && member.load >= settings.in_flight) return;
      const bool has_members = !member.has_ended;
      const std::exception_ptr last_error = last_error_;
      std::list<Job> job;
      job.splice(job.end(), queue_, queue_.begin());
      queued_bytes_ -= job.front().message.header.bytes;
      const std::optional<AnyPromise> room = std::exchange(job.front().room, {});
      const bool is_wanted = has_members && !job.front().answer.future().is_ready();
      if (is_wanted) {
        ++member.load;
        member.last_turn = ++turns_;
      }
      lock.unlock();
      if (is_wanted) attempt(member, std::move(job.front()));
      if (!has_members) job.front().answer.fail(last_error);
      job.clear();
      if (room) room->set({});
      lock.lock();
    }
  }

  void attempt(Slot& member, Job job) {
    const AnyPromise outcome;
    PreparedMessage message = job.message;
    job.answer.future().pass_failure_to(outcome.future());
    outcome.future().on_ready([self = shared_from_this(), &member, job = std::move(job)](
                                  const AnyFuture& done) { self->finish(member, job, done); });
    try {
      worker->channels->post(member.actor, std::move(message), outcome);
    } catch (...) {
      outcome.fail(std::current_exception());
    }
  }

  void finish(Slot& member, Job job, const AnyFuture& outcome) {
    const AskFailure failure = classify(outcome.error());
    const bool has_ended = failure == AskFailure::absent ||
                           (failure == AskFailure::interrupted &&
                            !worker->mail.is_live(worker->mail.resolve(member.actor.worker)));
    // An absent actor has not seen the message, so that attempt does not count.
    const bool is_retried =
        !job.message.packed.send && (failure == AskFailure::absent ||
                                     (failure == AskFailure::interrupted && job.retries-- > 0));
    if (!is_retried) job.answer.follow([&] { return outcome; });

    std::unique_lock lock(mutex_);
    --member.load;
    if (has_ended) {
      member.has_ended = true;
      last_error_ = outcome.error();
    }
    if (is_retried) {
      queued_bytes_ += job.message.header.bytes;
      queue_.push_front(std::move(job));
    }
    dispatch(lock);
  }

  std::mutex mutex_;
  std::vector<Slot> members_;
  std::list<Job> queue_;
  int64_t queued_bytes_ = 0;
  uint64_t turns_ = 0;
  std::exception_ptr last_error_;  // Of the member that has ended last.
};

ActorPool::ActorPool(ActorGroup group, const PoolSettings& settings) {
  if (group.members.empty()) throw InputError("a pool needs at least one actor");
  if (settings.in_flight < 1 || settings.retries < 0) {
    throw InputError(
        "a pool cannot have {} messages in flight and {} retries; the least are 1 and 0",
        settings.in_flight, settings.retries);
  }
  state_ = std::make_shared<State>(std::move(group), settings);
}

AnyFuture ActorPool::post(detail::EncodedMessage message, std::optional<Duration> timeout) const {
  const auto sender = runtime();
  if (sender != state_->worker) throw Error("the pool is from before the last join");
  auto prepared = PreparedMessage::of(*sender, Deliver::Kind::ask, std::move(message));
  prepared.header.is_reused = !prepared.packed.send;
  const AnyPromise answer = promise_answer(*sender, nullptr, prepared, timeout);
  answer.future().report_if_unheard("a message to a pool");
  note_ask(state_->group.members, answer.future());
  if (const auto room = state_->add({std::move(prepared), answer, state_->settings.retries}))
    hold_sender_back(state_->group.members, *room);
  return answer.future();
}

}  // namespace troupe::rpc
