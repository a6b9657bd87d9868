#include "rpc/group/coordinator.hpp"

#include <algorithm>

#include <fmt/ranges.h>

namespace troupe::rpc {
namespace {

using Seconds = std::chrono::duration<double>;

Cluster::Worker as_place(const Member& member) {
  return {member.node, member.worker.address, member.worker.name, false, member.worker.rank};
}

Member vacancy(int rank) {
  return {{.name = fmt::format("worker{}", rank), .rank = rank, .state = Worker::State::left}};
}

}  // namespace

Coordinator::Coordinator(Runtime& runtime, const Member& self, int world_size, bool starts_others,
                         std::function<void()> on_progress)
    : runtime_(&runtime),
      world_size_(world_size),
      on_progress_(std::move(on_progress)),
      deadline_(runtime.timers.after(runtime.options.startup)),
      members_{self},
      membership_(*this, {as_place(self)}, {as_place(self)},
                  Seconds(runtime.options.node.patience).count()) {
  for (int rank = 1; rank < world_size; ++rank) members_.push_back(vacancy(rank));
  for (int rank = 1; starts_others && rank < world_size; ++rank) {
    restarts_left_[rank] = runtime.options.restarts;
    start_process(rank);
  }
  runtime.timers.add(Duration(0), [this] { advance(); });
  runtime.timers.add(runtime.options.startup, [this] { advance(); });
}

// -- What `Membership` asks for ------------------------------------------------------------------

double Coordinator::time() const {
  return Seconds(runtime_->platform->now().time_since_epoch()).count();
}

double Coordinator::wake_in(double seconds) {
  const double due = time() + seconds;
  runtime_->timers.add(std::chrono::ceil<Duration>(Seconds(seconds)) + Duration(1),
                       [this] { advance(); });
  return due;
}

// Rank 0 cannot dial a worker. It can start one of its own, and must wait for any other.
void Coordinator::dial(const Cluster::Worker& lost) {
  const int rank = lost.place;
  if (!may_restart(rank) || starts_.contains(rank)) return;
  --restarts_left_[rank];
  runtime_->log(fmt::format("{}; starting it again", describe_loss(members_[rank].worker)));
  start_process(rank);
}

uint64_t Coordinator::probe(const Cluster::Worker& prober, Membership::Workers targets) {
  LinkProbe probe{++probes_};
  for (const Cluster::Worker& target : targets)
    probe.targets.push_back({{target.name, target.place, target.address}, target.node});
  runtime_->mail.send_to_node(prober.node, std::move(probe));
  return probes_;
}

// -- Events --------------------------------------------------------------------------------------

void Coordinator::receive(const Enlist& enlist) {
  const NodeId node = enlist.member.node;
  runtime_->platform->watch(node);
  const bool is_dismissing = phase_ == Phase::dismissing;
  const Dismissal objection = is_dismissing ? dismissal_ : Dismissal{objection_to(enlist), true};
  if (objection.objection.empty()) {
    arrivals_.push_back(enlist);
  } else if (phase_ == Phase::gathering) {
    arrivals_.push_back(enlist);
    dismiss(objection);
  } else {
    runtime_->mail.send_to_node(node, objection);
  }
  advance();
}

void Coordinator::receive(const LinkReport& report) {
  if (phase_ == Phase::linking && !report.failure.empty()) {
    dismiss({report.failure});
    return;
  }
  membership_.note_probe(report.id, report.reached);
  advance();
}

void Coordinator::receive(const LinkLost& report) {
  reported_cuts_.push_back(report);
  advance();
}

void Coordinator::receive(const RosterConfirmed& confirmed) {
  if (confirmed.version != version_ || unconfirmed_.erase(confirmed.worker) == 0 ||
      !unconfirmed_.empty()) {
    return;
  }
  for (const Member& member : members_) {
    if (member.worker.is_live())
      runtime_->mail.send_to_node(member.node, Roster{.version = version_, .is_agreed = true});
  }
  for (const auto& [admitted, worker] : std::exchange(unannounced_, {})) admitted.set(worker);
}

void Coordinator::lose(NodeId node, const std::string& cause) {
  if (dismissed_.erase(node) > 0 && dismissed_.empty())
    runtime_->mail.send_to_node(members_[0].node, dismissal_);
  std::erase_if(arrivals_, [&](const Enlist& arrival) { return arrival.member.node == node; });
  const auto candidate =
      std::ranges::find(candidates_, node, [](const auto& entry) { return entry.second.node; });
  if (candidate != candidates_.end()) {
    const int rank = candidate->first;
    const std::string loss = fmt::format("{} is lost: {}", candidate->second.worker.name, cause);
    candidates_.erase(candidate);
    membership_.lose(node);
    phase_ == Phase::linking ? dismiss({loss}) : fail_start(rank, cause);
  }
  const auto member = std::ranges::find(members_, node, &Member::node);
  if (member != members_.end() && member->worker.is_live()) drop_member(*member, cause);
  advance();
}

Future<Worker> Coordinator::add_worker() {
  const int rank = static_cast<int>(members_.size());
  if (phase_ != Phase::running) throw Error("add_worker: the group is ending");
  if (rank == max_workers) throw InputError("add_worker: all {} ranks are taken", max_workers);
  members_.push_back(vacancy(rank));
  restarts_left_[rank] = runtime_->options.restarts;
  const Future<Worker> admitted = starts_[rank].admitted.emplace().future();
  start_process(rank);
  return admitted;
}

void Coordinator::remove_worker(int rank) {
  Worker& worker = members_.at(rank).worker;
  if (worker.state != Worker::State::up) return;
  worker.state = Worker::State::leaving;
  publish();
}

void Coordinator::note_departure(int rank) {
  Member& member = members_.at(rank);
  if (!member.worker.is_live()) return;
  member.worker.state = Worker::State::left;
  membership_.lose(member.node);
  list_places();
  publish();
  advance();
}

bool Coordinator::expects_workers() const {
  return !starts_.empty() || std::ranges::any_of(restarts_left_, [this](const auto& entry) {
    return may_restart(entry.first);
  });
}

void Coordinator::stop() {
  phase_ = Phase::stopped;
  starts_.clear();
  restarts_left_.clear();
  unannounced_.clear();
}

// -- Deciding ------------------------------------------------------------------------------------

void Coordinator::advance() {
  if (phase_ == Phase::gathering) gather();
  if (phase_ != Phase::linking && phase_ != Phase::running) return;
  take_arrivals();
  membership_.poll();
  if (membership_.is_settled()) resolve_cuts();
  if (membership_.is_settled()) admit();
  on_progress_();
}

void Coordinator::gather() {
  std::set<int> missing;
  for (int rank = 1; rank < world_size_; ++rank) missing.insert(missing.end(), rank);
  for (const Enlist& arrival : arrivals_) missing.erase(arrival.member.worker.rank);
  if (missing.empty()) {
    phase_ = Phase::linking;
  } else if (runtime_->platform->now() >= deadline_) {
    dismiss({fmt::format(
        "of {} workers, rank {} did not come to {} within {} s; all must run this program, with "
        "the same credentials",
        world_size_, fmt::join(missing, ", "), members_[0].worker.address,
        Seconds(runtime_->options.startup).count())});
  }
}

std::string Coordinator::objection_to(const Enlist& newcomer) const {
  const Worker& worker = newcomer.member.worker;
  const bool is_extra = worker.rank == Enlist::any_rank;
  if (!is_extra && newcomer.world_size != world_size_) {
    return fmt::format("the world size is {} for rank 0, but {} for rank {}", world_size_,
                       newcomer.world_size, worker.rank);
  }
  if (is_extra && std::ssize(members_) + std::ssize(arrivals_) >= max_workers)
    return fmt::format("all {} ranks are taken", max_workers);
  if (worker.rank >= std::ssize(members_) || (!is_extra && worker.rank < 1))
    return fmt::format("the group has no rank {} for a worker to take", worker.rank);

  std::vector<const Worker*> others;
  for (const Member& member : members_) {
    if (member.node != 0) others.push_back(&member.worker);
  }
  for (const auto& [rank, candidate] : candidates_) others.push_back(&candidate.worker);
  for (const Enlist& arrival : arrivals_) others.push_back(&arrival.member.worker);
  for (const Worker* other : others) {
    const bool has_same_rank = !is_extra && other->rank == worker.rank;
    if (has_same_rank && phase_ == Phase::gathering) {
      return fmt::format("two workers have rank {}: at {} and at {}", worker.rank, other->address,
                         worker.address);
    }
    if (!has_same_rank && !worker.name.empty() && other->name == worker.name) {
      return fmt::format("two workers are called '{}': ranks {} and {}", worker.name, other->rank,
                         is_extra ? std::ssize(members_) : worker.rank);
    }
  }
  return "";
}

// A worker may return before its predecessor's silence has been noticed, so it waits for its rank.
void Coordinator::take_arrivals() {
  std::erase_if(arrivals_, [this](const Enlist& arrival) {
    const int rank = arrival.member.worker.rank;
    const bool is_free = rank == Enlist::any_rank
                             ? phase_ == Phase::running
                             : !members_[rank].worker.is_live() && !candidates_.contains(rank);
    if (is_free) accept(arrival.member);
    return is_free;
  });
}

void Coordinator::accept(Member newcomer) {
  Worker& worker = newcomer.worker;
  if (worker.rank == Enlist::any_rank) {
    worker.rank = static_cast<int>(members_.size());
    members_.push_back(vacancy(worker.rank));
  }
  const Member& predecessor = members_[worker.rank];
  if (worker.name.empty()) worker.name = predecessor.worker.name;
  worker.restarts = predecessor.node == 0 ? 0 : predecessor.worker.restarts + 1;
  candidates_[worker.rank] = newcomer;
  list_places();
  membership_.note_dial(worker.rank, as_place(newcomer));
}

void Coordinator::list_places() {
  Membership::Workers places;
  for (const Member& member : members_) {
    if (member.worker.state != Worker::State::left || candidates_.contains(member.worker.rank))
      places.push_back(as_place(member));
  }
  membership_.list(places);
}

// A link also fails when one end dies, which rank 0 may hear of later. So it first has all members
// answer a probe, and then blames only links whose two ends live.
void Coordinator::resolve_cuts() {
  const auto is_moot = [this](const LinkLost& cut) {
    return std::ranges::any_of(std::array{cut.from, cut.to}, [this](WorkerId end) {
      const Member& member = members_.at(rank_of(end));
      return member.id() != end || !member.worker.is_live();
    });
  };
  for (const LinkLost& cut : std::exchange(checked_cuts_, {})) {
    if (is_moot(cut)) continue;
    Member& from = members_[rank_of(cut.from)];
    Member& to = members_[rank_of(cut.to)];
    membership_.note_cut(from.node, to.node);
    const bool keeps_to =
        std::ranges::count(membership_.choose(true), to.node, &Cluster::Worker::node) > 0;
    drop_member(keeps_to ? from : to,
                fmt::format("its link to {} has failed", (keeps_to ? to : from).worker.name));
  }
  std::erase_if(reported_cuts_, is_moot);
  checked_cuts_.swap(reported_cuts_);
  if (!checked_cuts_.empty()) membership_.suspect_links();
}

void Coordinator::admit() {
  if (candidates_.empty() && phase_ == Phase::running) return;
  const Membership::Workers chosen = membership_.choose(true);
  const auto newcomers = std::ranges::count_if(
      chosen, [this](const Cluster::Worker& place) { return candidates_.contains(place.place); });
  const auto live = std::ranges::count_if(members_, &Worker::is_live, &Member::worker);
  if (std::ssize(chosen) < live + newcomers) return;
  if (phase_ == Phase::linking ? std::ssize(chosen) < world_size_ : newcomers == 0) return;

  for (const auto& [place, has_served] : membership_.adopt(chosen)) {
    const Member& member = members_[place.place] = candidates_.extract(place.place).mapped();
    if (auto start = starts_.extract(place.place); start && start.mapped().admitted)
      unannounced_.emplace_back(*start.mapped().admitted, member.worker);
  }
  phase_ = Phase::running;
  publish();
}

void Coordinator::drop_member(Member& member, const std::string& cause) {
  if (member.worker.state == Worker::State::leaving) restarts_left_.erase(member.worker.rank);
  member.worker.state = Worker::State::lost;
  member.worker.cause = cause;
  if (phase_ != Phase::running) return;
  membership_.lose(member.node);
  publish();
}

void Coordinator::publish() {
  ++version_;
  unconfirmed_.clear();
  for (const Member& member : members_) {
    if (!member.worker.is_live()) continue;
    unconfirmed_.insert(member.id());
    runtime_->mail.send_to_node(member.node,
                                Roster{version_, members_, false, runtime_->tracer.is_on()});
  }
}

// The others hang up once they have read why. Rank 0 fails after that, or they might not read it.
void Coordinator::dismiss(const Dismissal& dismissal) {
  phase_ = Phase::dismissing;
  dismissal_ = dismissal;
  for (const Enlist& arrival : arrivals_) dismissed_.insert(arrival.member.node);
  for (const auto& [rank, candidate] : candidates_) dismissed_.insert(candidate.node);
  for (const NodeId node : dismissed_) runtime_->mail.send_to_node(node, dismissal);
  runtime_->timers.add(Duration(dismissed_.empty() ? 0 : 2000),
                       [this] { runtime_->mail.send_to_node(members_[0].node, dismissal_); });
}

// -- The workers that rank 0 starts --------------------------------------------------------------

bool Coordinator::may_restart(int rank) const {
  const auto left = restarts_left_.find(rank);
  return left != restarts_left_.end() && left->second > 0 &&
         members_[rank].worker.state == Worker::State::lost && !candidates_.contains(rank);
}

void Coordinator::start_process(int rank) {
  starts_[rank].deadline = runtime_->timers.after(runtime_->options.startup);
  runtime_->platform->start_worker(rank);
  if (!std::exchange(is_checking_starts_, true))
    runtime_->timers.add(Duration(100), [this] { check_starts(); });
}

void Coordinator::check_starts() {
  for (const auto& [rank, start] : std::map(starts_)) {
    if (candidates_.contains(rank)) continue;  // The end of its link would tell.
    std::string fate = runtime_->platform->fate_of(rank);
    if (fate.empty() && phase_ == Phase::running && runtime_->platform->now() > start.deadline)
      fate = "it did not come in time";
    if (fate.empty()) continue;
    if (phase_ == Phase::gathering) dismiss({fmt::format("rank {} did not start: {}", rank, fate)});
    fail_start(rank, fate);
    if (phase_ == Phase::running && may_restart(rank)) membership_.note_dial(rank, std::nullopt);
  }
  is_checking_starts_ = !starts_.empty();
  if (is_checking_starts_) runtime_->timers.add(Duration(100), [this] { check_starts(); });
  advance();
}

void Coordinator::fail_start(int rank, const std::string& cause) {
  const auto start = starts_.extract(rank);
  if (!start || !start.mapped().admitted) return;
  start.mapped().admitted->fail(
      std::make_exception_ptr(NodeError("rank {} did not start: {}", rank, cause)));
}

}  // namespace troupe::rpc
