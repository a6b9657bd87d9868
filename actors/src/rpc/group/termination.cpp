#include "rpc/group/termination.hpp"

#include <algorithm>
#include <ranges>

#include <fmt/ranges.h>

#include "rpc/calls/calling.hpp"

namespace troupe::rpc {

std::vector<Member> Termination::live_members() const {
  std::vector<Member> members = runtime_->mail.members();
  std::erase_if(members, [](const Member& member) { return !member.worker.is_live(); });
  return members;
}

// -- On every worker -----------------------------------------------------------------------------

void Termination::barrier(const AnyPromise& passed) {
  if (is_ending_) {
    passed.fail(std::make_exception_ptr(NodeError("barrier: RPC is ending")));
    return;
  }
  barriers_.push_back(passed);
  runtime_->mail.send(leader_, Arrival{runtime_->mail.self(), false});
}

void Termination::join() {
  if (std::exchange(has_joined_, true)) return;
  runtime_->mail.send(leader_, Arrival{runtime_->mail.self(), true});
  explain_after(std::chrono::seconds(10));
}

void Termination::receive(const EndBarrier& end) {
  if (barriers_.empty()) return;
  const AnyPromise passed = barriers_.front();
  barriers_.pop_front();
  if (end.failure.empty()) {
    passed.set({});
    return;
  }
  passed.fail(std::make_exception_ptr(NodeError("barrier: {}", end.failure)));
}

void Termination::receive(const AwaitRest& wave) {
  runtime_->activity->on_rest([worker = runtime_->weak_from_this(), wave](int64_t work) {
    const auto kept = worker.lock();
    if (!kept) return;
    // By way of the agent, so that it follows any `TreeNews`.
    kept->run_on_agent(
        [=] { kept->mail.send(maker_of(wave.wave), AtRest{wave.wave, kept->mail.self(), work}); });
  });
}

void Termination::on_change(const Worker& worker) {
  if (id_of(worker) == leader_ && !worker.is_live()) {
    leader_ = live_members().front().id();
    while (!barriers_.empty()) receive(EndBarrier{describe_loss(worker)});
    if (has_joined_) runtime_->mail.send(leader_, Arrival{runtime_->mail.self(), true});
  }
  wave_ = 0;
  work_before_.clear();
  advance();
}

void Termination::receive(const Goodbye& goodbye) {
  say_goodbye(goodbye.outcome);
  note_gone(goodbye.worker);
}

void Termination::say_goodbye(const JobOutcome& outcome) {
  if (std::exchange(is_ending_, true)) return;
  hooks_.on_ending();
  verdict_ = outcome;
  runtime_->tracer.flush();
  for (const Member& member : live_members()) {
    awaited_goodbyes_.insert(member.id());
    runtime_->mail.send(member.id(), Goodbye{runtime_->mail.self(), outcome});
  }
}

void Termination::note_gone(WorkerId worker) {
  awaited_goodbyes_.erase(worker);
  if (awaited_goodbyes_.empty()) outcome_.set(verdict_);
}

void Termination::end_alone() {
  is_ending_ = true;
  while (!barriers_.empty()) receive(EndBarrier{"this worker has left"});
  outcome_.set(JobOutcome());
}

// -- On the leader -------------------------------------------------------------------------------

// The sender may have heard of the last leader's loss before this worker has.
void Termination::receive(const Arrival& arrival) {
  if (arrival.is_at_join) {
    joined_.insert(arrival.worker);
  } else {
    ++at_barrier_[arrival.worker];
  }
  advance();
}

void Termination::receive(const TreeNews& news) {
  has_trees_ = true;
  if (!news.is_owned) roots_.insert(news.worker);
  if (!news.failure.empty()) failures_.push_back(news.failure);
}

void Termination::advance() {
  if (is_ending_ || leader_ != runtime_->mail.self() || (at_barrier_.empty() && !has_joined_))
    return;
  const std::vector<Member> live = live_members();
  const auto has_joined = [this](const Member& member) { return joined_.contains(member.id()); };
  const auto has_arrived = [&](const Member& member) {
    return has_joined(member) || at_barrier_.contains(member.id());
  };
  while (!at_barrier_.empty() && std::ranges::all_of(live, has_arrived)) end_barrier(live);
  if (wave_ == 0 && std::ranges::all_of(live, has_joined) && !hooks_.expects_workers())
    start_wave();
}

void Termination::end_barrier(const std::vector<Member>& live) {
  EndBarrier end;
  for (const Member& member : std::views::reverse(live)) {
    if (!at_barrier_.contains(member.id()))
      end.failure = fmt::format("{} has called join instead", member.worker.name);
  }
  for (const Member& member : runtime_->mail.members()) {
    if (member.worker.state == Worker::State::lost) end.failure = describe_loss(member.worker);
  }
  for (auto& [worker, count] : at_barrier_) {
    runtime_->mail.send(worker, end);
    --count;
  }
  std::erase_if(at_barrier_, [](const auto& entry) { return entry.second == 0; });
}

void Termination::start_wave() {
  const Id wave = wave_ = runtime_->mail.new_id();
  const std::vector<Member> live = live_members();
  wave_size_ = live.size();
  work_.clear();
  const auto send = [this, wave, live] {
    for (const Member& member : live) runtime_->mail.send(member.id(), AwaitRest{wave});
  };
  // Waves go on for as long as timers make work, and should not take a core meanwhile.
  constexpr int quick_waves = 6;
  ++waves_;
  if (waves_ <= quick_waves || waves_ % 2 == 0) {
    send();
    return;
  }
  runtime_->timers.add(Duration(1 + waves_ % 7), send);
}

void Termination::receive(const AtRest& report) {
  if (report.wave != wave_ || is_ending_) return;
  work_[report.worker] = report.work;
  if (work_.size() < wave_size_) return;
  wave_ = 0;
  if (work_ == work_before_ && !hooks_.expects_workers()) {
    say_goodbye(judge());
    return;
  }
  work_before_ = work_;
  advance();
}

// In a job with supervisors, a worker that had finished its own work was there only to serve,
// unless it had the root of a tree.
JobOutcome Termination::judge() const {
  JobOutcome outcome{.failures = failures_};
  for (const Member& member : runtime_->mail.members()) {
    const bool is_covered =
        has_trees_ && joined_.contains(member.id()) && !roots_.contains(member.id());
    if (member.worker.state == Worker::State::lost && !is_covered)
      outcome.losses.push_back(member.worker);
  }
  return outcome;
}

// -- Saying what `join` waits for ----------------------------------------------------------------

void Termination::explain_after(Duration delay) {
  runtime_->timers.add(delay, [this, delay] {
    if (is_ending_) return;
    if (leader_ == runtime_->mail.self()) explain();
    explain_after(6 * delay);
  });
}

void Termination::explain() {
  std::vector<std::string> absent;
  for (const Member& member : live_members()) {
    if (!joined_.contains(member.id())) absent.push_back(member.worker.name);
  }
  if (!absent.empty()) {
    runtime_->log(fmt::format("join waits for {} to call it", fmt::join(absent, ", ")));
    return;
  }
  if (hooks_.expects_workers()) runtime_->log("join waits for a worker that is starting");
  for (const Member& member : live_members()) {
    request(*runtime_, member.id(), {"troupe.group.unfinished"},
            {.is_internal = true, .is_standing = true})
        .on_ready([this, name = member.worker.name](const AnyFuture& done) {
          const std::string work = done.error() ? "" : Future<std::string>(done).wait();
          if (!work.empty()) runtime_->log(fmt::format("join waits on {} for {}", name, work));
        });
  }
}

}  // namespace troupe::rpc
