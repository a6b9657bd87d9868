#include "rpc/group/assembly.hpp"

#include <algorithm>

#include <fmt/ranges.h>

#include "rpc/state/pending_calls.hpp"

namespace troupe::rpc {
namespace {

using namespace std::chrono_literals;

constexpr auto assembly_name = "rpc.assembly";

double in_seconds(Duration time) { return std::chrono::duration<double>(time).count(); }

/// Why `newcomer` cannot join those `present`; empty if it can.
std::string objection_to(const Enlist& newcomer, const std::map<int, Member>& present,
                         int world_size) {
  const Worker& worker = newcomer.member.worker;
  if (newcomer.world_size != world_size) {
    return fmt::format("the world size is {} for rank 0, but {} for rank {}", world_size,
                       newcomer.world_size, worker.rank);
  }
  for (const auto& [rank, member] : present) {
    if (rank == worker.rank) {
      return fmt::format("two workers have rank {}: at {} and at {}", rank, member.worker.address,
                         worker.address);
    }
    if (member.worker.name == worker.name) {
      return fmt::format("two workers are called '{}': ranks {} and {}", worker.name, rank,
                         worker.rank);
    }
  }
  return "";
}

[[noreturn]] void throw_objection(const Roster& roster) {
  if (roster.is_late) throw NodeError(roster.objection);
  throw InputError(roster.objection);
}

}  // namespace

Assembly::Assembly(Node& node) : exchange_(&node.exchange()), self_(exchange_->system()) {
  exchange_->enroll(assembly_name, caf::actor_cast<caf::actor>(self_));
}

void Assembly::receive(std::optional<Clock::time_point> deadline) {
  const auto limit = deadline ? std::max<Clock::duration>(*deadline - Clock::now(), 1ms) : 1h;
  self_->receive([&](Enlist& enlist) { enlistments_.push_back(std::move(enlist)); },
                 [&](Roster& roster) { roster_ = std::move(roster); },
                 [&](const Report& report) { reports_[report.rank].push_back(report); },
                 [&](const NodeLost& lost) { lost_.emplace(lost.node, lost.cause); },
                 caf::after(std::chrono::ceil<Duration>(limit)) >> [] {});
}

void Assembly::watch(NodeId node) { exchange_->watch(node, caf::actor_cast<caf::actor>(self_)); }

std::vector<Member> Assembly::convene(const Member& self, int world_size, Duration limit,
                                      const std::function<void()>& check) {
  const auto deadline = deadline_after(limit);
  std::map<int, Member> present{{0, self}};
  std::vector<NodeId> nodes;
  while (std::ssize(present) < world_size && Clock::now() < deadline) {
    check();
    receive(std::min(deadline, Clock::now() + 100ms));
    for (const Enlist& newcomer : std::exchange(enlistments_, {})) {
      watch(nodes.emplace_back(newcomer.member.node));
      const std::string objection = objection_to(newcomer, present, world_size);
      if (!objection.empty()) dismiss(nodes, {.objection = objection});
      present.emplace(newcomer.member.worker.rank, newcomer.member);
    }
  }

  Roster roster;
  std::vector<int> missing;
  for (int rank = 0; rank < world_size; ++rank) {
    if (present.contains(rank)) {
      roster.members.push_back(present.at(rank));
    } else {
      missing.push_back(rank);
    }
  }
  if (!missing.empty()) {
    dismiss(nodes,
            {.objection = fmt::format(
                 "of {} workers, rank {} did not come to {} within {} s; all must run "
                 "this program, with the same credentials",
                 world_size, fmt::join(missing, ", "), self.worker.address, in_seconds(limit)),
             .is_late = true});
  }
  for (const NodeId node : nodes) exchange_->send({node, assembly_name}, roster);
  return roster.members;
}

void Assembly::dismiss(const std::vector<NodeId>& nodes, const Roster& roster) {
  for (const NodeId node : nodes) exchange_->send({node, assembly_name}, roster);
  // The other workers hang up once they have read the roster.
  const auto deadline = Clock::now() + 2s;
  const auto is_gone = [this](NodeId node) { return lost_.contains(node); };
  while (!std::ranges::all_of(nodes, is_gone) && Clock::now() < deadline) receive(deadline);
  throw_objection(roster);
}

std::vector<Member> Assembly::enlist(const Member& self, const Placement& place, Duration limit) {
  const NodeId host = exchange_->node().connect(place.rendezvous);
  watch(host);
  exchange_->send({host, assembly_name}, Enlist{self, place.world_size});
  // Rank 0 began to wait before this worker arrived, so its message about missing workers comes
  // before this deadline.
  const auto deadline = deadline_after(limit) + 1s;
  while (!roster_ && !lost_.contains(host) && Clock::now() < deadline) receive(deadline);
  if (!roster_ && lost_.contains(host)) {
    throw NodeError("rank 0, at {}, was lost before all workers had come: {}", place.rendezvous,
                    lost_[host]);
  }
  if (!roster_) {
    throw NodeError(
        "rank 0, at {}, did not admit rank {} within {} s: others are missing, or it has all "
        "its workers already",
        place.rendezvous, place.rank, in_seconds(limit));
  }
  if (!roster_->objection.empty()) throw_objection(*roster_);
  roster_->members.at(0).worker.address = place.rendezvous;
  return roster_->members;
}

// The higher rank of each pair connects. The lower rank learns through rank 0 that the link exists.
void Assembly::link(const std::vector<Member>& members, int rank) {
  members_ = members;
  rank_ = rank;
  for (int lower = 1; lower < rank; ++lower)
    exchange_->node().connect(members[lower].worker.address);
  const auto others = std::span(members).subspan(1);
  if (rank == 0) {
    collect_reports(others);
    send_report(others, {});
  } else {
    send_report({&members.front(), 1}, {rank});
    collect_reports({&members.front(), 1});
  }
  for (const Member& member : members) watch(member.node);
}

void Assembly::send_report(std::span<const Member> to, const Report& report) {
  for (const Member& member : to) exchange_->send({member.node, assembly_name}, report);
}

std::map<int, Report> Assembly::collect_reports(std::span<const Member> from) {
  std::map<int, Report> reports;
  for (const Member& member : from) {
    std::deque<Report>& queue = reports_[member.worker.rank];
    while (queue.empty() && !lost_.contains(member.node)) receive();
    if (queue.empty()) continue;
    reports.emplace(member.worker.rank, queue.front());
    queue.pop_front();
  }
  return reports;
}

std::map<int, Report> Assembly::exchange_reports(const Report& report) {
  send_report(members_, report);
  return collect_reports(members_);
}

void Assembly::barrier() {
  const std::map<int, Report> reports = exchange_reports({rank_});
  for (const Member& member : members_) {
    const auto report = reports.find(member.worker.rank);
    if (report == reports.end())
      throw NodeError("barrier: {}", describe_loss(member.worker, lost_.at(member.node)));
    if (report->second.stage != Report::Stage::barrier) {
      throw NodeError("barrier: {} has called join instead", member.worker.name);
    }
  }
}

// Termination detection in rounds of reports. If all workers were idle in two consecutive rounds,
// and none began any work in between, then all were idle at one moment, and no message was in
// flight.
std::map<int, std::string> Assembly::adjourn(const std::function<int64_t()>& await_rest) {
  // Another worker can decide a round earlier than this one only if a dying worker's last report
  // reached just some of the workers.
  const auto is_leaving = [](const auto& entry) {
    return entry.second.stage == Report::Stage::leaving;
  };
  std::map<int, Report> reports;
  for (bool is_over = false; !is_over;) {
    const auto before =
        std::exchange(reports, exchange_reports({rank_, Report::Stage::joining, await_rest()}));
    const auto is_unchanged = [&](const auto& entry) {
      const auto& [rank, report] = entry;
      return report.stage == Report::Stage::joining && before.contains(rank) &&
             before.at(rank).fields() == report.fields();
    };

    is_over =
        std::ranges::all_of(reports, is_unchanged) || std::ranges::any_of(reports, is_leaving);
  }

  std::map<int, std::string> losses;
  for (const Member& member : members_) {
    if (!reports.contains(member.worker.rank)) losses[member.worker.rank] = lost_.at(member.node);
  }
  // A worker that sends `leaving` has received our last report, so the links may close.
  if (std::ranges::none_of(reports, is_leaving)) exchange_reports({rank_, Report::Stage::leaving});
  return losses;
}

}  // namespace troupe::rpc
