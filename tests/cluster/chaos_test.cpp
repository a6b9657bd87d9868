// One run of `troupe train` on four hosts, through a seeded series of faults of processes and
// links.
//
//   TROUPE_TEST_SEED     Chooses the series. With an odd seed the job has two replicas.
//   TROUPE_CHAOS_FAULTS  Its length. By default there is one fault of each kind.
//   TROUPE_CHAOS_KINDS   The kinds to draw from, such as "freeze,outage". By default, all.
//
// A fault lasts until the job has taken new steps in spite of it. Then it is mended, and the next
// may come while the driver is still taking nodes back.

#include "harness/chaos.hpp"

#include <algorithm>
#include <array>
#include <csignal>
#include <random>
#include <utility>

#include "training_job.hpp"

namespace troupe::test {
namespace {

class ChaosBetweenHosts : public TrainingJob {
 protected:
  struct Kind {
    std::string name;
    size_t nodes_at_work;  ///< That the fault needs.
    void (ChaosBetweenHosts::*inflict)();
  };

  static std::vector<Kind> chosen_kinds() {
    using Self = ChaosBetweenHosts;
    std::vector<Kind> kinds{{"kill", 1, &Self::kill_a_node},
                            {"freeze", 2, &Self::freeze_a_node},
                            {"terminate", 2, &Self::terminate_a_node},
                            {"kill-driver", 1, &Self::kill_driver},
                            {"terminate-driver", 1, &Self::terminate_driver},
                            {"hang-up-driver", 1, &Self::hang_up_driver},
                            {"terminate-all", 1, &Self::terminate_all},
                            {"cut", 2, &Self::cut_neighbours},
                            {"cut-one-way", 2, &Self::cut_neighbours_one_way},
                            {"cut-from-peers", 3, &Self::cut_from_peers},
                            {"cut-groups", 4, &Self::cut_between_groups},
                            {"cut-from-driver", 2, &Self::cut_from_driver},
                            {"outage", 1, &Self::short_outage},
                            {"long-outage", 1, &Self::long_outage},
                            {"slow", 2, &Self::slow_links},
                            {"very-slow", 2, &Self::recover_over_a_very_slow_link},
                            {"in-recovery", 3, &Self::fault_in_recovery},
                            {"in-replay", 2, &Self::fault_in_replay},
                            {"in-checkpoint", 2, &Self::fault_in_checkpoint}};
    if (const char* names = std::getenv("TROUPE_CHAOS_KINDS")) {
      const std::string list = fmt::format(",{},", names);
      std::erase_if(
          kinds, [&](const Kind& kind) { return occurrences(list, ',' + kind.name + ',') == 0; });
      if (std::ssize(kinds) != occurrences(list, ",") - 1) {
        throw Error("TROUPE_CHAOS_KINDS={} has an unknown kind", names);
      }
    }
    return kinds;
  }

  /// Returns whether the job went back to a checkpoint meanwhile.
  bool suffer(const Kind& kind) {
    await(fmt::format("{} nodes to be at work", kind.nodes_at_work), [&] {
      at_work_ = hosts_at_work();
      return at_work_.size() >= kind.nodes_at_work;
    });
    const Process* first_driver = &driver();
    const int64_t rollbacks = said(rollback);
    (this->*kind.inflict)();
    // The first step may have been complete, but not reported, before the fault.
    advance(3 + roll(7));
    const bool went_back = &driver() != first_driver || said(rollback) > rollbacks;
    mend_all();
    thaw_all();
    return went_back;
  }

  const int64_t seed = number_from_environment("TROUPE_TEST_SEED", 1);
  std::mt19937_64 dice{static_cast<uint64_t>(seed)};

 private:
  static constexpr auto rollback = "going on from step";

  /// Takes one number from the dice whatever `sides` is, so that timing cannot shift the series.
  int roll(size_t sides) { return static_cast<int>(dice() % sides); }

  /// A node that is at work, and that this fault has not drawn yet.
  std::string draw_node() {
    const auto drawn = at_work_.begin() + roll(at_work_.size());
    std::string host = *drawn;
    at_work_.erase(drawn);
    return host;
  }

  /// The hosts of two stages that exchange tensors, in either order.
  std::pair<std::string, std::string> draw_neighbours() {
    const size_t depth = std::max<size_t>(at_work_.size() / settings().replicas, 2);
    const size_t pipeline = roll(at_work_.size() / depth);
    const size_t first = pipeline * depth + roll(depth - 1);
    const size_t flip = roll(2);
    return {at_work_.at(first + flip), at_work_.at(first + 1 - flip)};
  }

  Names nodes_but(const Names& left_out) const {
    Names others = settings().nodes;
    for (const std::string& host : left_out) std::erase(others, host);
    return others;
  }

  // Processes.

  void restart_node(const std::string& host) {
    kill_node(host);
    start_node(host);
  }

  void freeze(const std::string& host) {
    send_signal(node(host), SIGSTOP);
    frozen_.push_back(host);
  }

  void thaw_all() {
    for (const std::string& host : std::exchange(frozen_, {})) send_signal(node(host), SIGCONT);
  }

  void kill_a_node() { restart_node(draw_node()); }
  void freeze_a_node() { freeze(draw_node()); }

  void terminate_a_node() {
    const std::string host = draw_node();
    send_signal(node(host), SIGTERM);
    await("the node's end", [&] { return !is_running(node(host).pid()); });
    start_node(host);
  }

  void kill_driver() {
    send_signal(driver(), SIGKILL);
    await_driver_end();
    thaw_all();
    start_driver();
  }

  void await_orderly_stop(int signal) {
    if (const int status = await_driver_end(); status != 128 + signal) {
      throw Error("signal {} ended the driver with status {}:\n{}", signal, status, driver().err());
    }
  }

  void stop_and_resume(int signal) {
    send_signal(driver(), signal);
    await_orderly_stop(signal);
    start_driver();
  }

  void terminate_driver() { stop_and_resume(SIGTERM); }
  void hang_up_driver() { stop_and_resume(roll(2) == 0 ? SIGHUP : SIGUSR1); }

  /// As a scheduler does when it preempts a job.
  void terminate_all() {
    send_signal(driver(), SIGTERM);
    for (const std::string& host : settings().nodes) send_signal(node(host), SIGTERM);
    await_orderly_stop(SIGTERM);
    for (const std::string& host : settings().nodes) {
      if (!eventually([&] { return !is_running(node(host).pid()); })) {
        throw Error("the node on {} outlives SIGTERM and its driver:\n{}", host, node(host).err());
      }
      start_node(host);
    }
    start_driver();
  }

  // Links.

  void cut_neighbours() {
    const auto [host, other] = draw_neighbours();
    cut({host}, {other});
  }

  void cut_neighbours_one_way() {
    const auto [sender, receiver] = draw_neighbours();
    cut_one_way({sender}, {receiver});
  }

  void cut_from_peers() {
    const Names alone{draw_node()};
    cut(alone, nodes_but(alone));
  }

  /// The driver reaches both groups, or only one.
  void cut_between_groups() {
    const Names group{draw_node(), draw_node()};
    Names others = nodes_but(group);
    if (roll(2) == 0) others.emplace_back("desk");
    cut(group, others);
  }

  /// In one direction, in the other, or in both.
  void cut_from_driver() {
    const Names host{draw_node()};
    const int way = roll(3);
    if (way != 0) cut_one_way(host, {"desk"});
    if (way != 1) cut_one_way({"desk"}, host);
  }

  /// No job can go on in an outage, so this is the one fault that the clock ends.
  void outage(double patiences) {
    Names all = settings().nodes;
    all.emplace_back("desk");
    cut_one_way(all, all);
    const auto end = std::chrono::steady_clock::now() + patiences * settings().patience;
    await("the outage's end", [&] { return std::chrono::steady_clock::now() > end; });
    mend_all();
  }

  /// About as long as the patience, so that all, some or none of the processes notice it.
  void short_outage() { outage(0.5 + roll(100) / 100.0); }
  void long_outage() { outage(5); }

  void slow_links() {
    for (const std::string& host : {draw_node(), draw_node(), std::string("desk")}) {
      slow_down(host, 2000 + roll(8000));
    }
    advance(7);  // One of these steps has a checkpoint.
  }

  /// The state, of 170 kB for each replica, then takes longer than the patience to reach the nodes.
  void recover_over_a_very_slow_link() {
    slow_down("desk", static_cast<int>(settings().replicas) * (800 + roll(300)));
    const std::string host = draw_node();
    kill_node(host);
    advance(3);
    mend_all();
    start_node(host);
  }

  // Two at once.

  /// A frozen node holds up the recovery from another's death, so the second fault is sure to fall
  /// within that recovery.
  void fault_in_recovery() {
    const int64_t losses = said("is lost");
    const std::string second = draw_node();
    freeze(second);
    kill_a_node();
    await("a loss", [&] { return said("is lost") > losses; });
    switch (roll(4)) {
      case 0:
        frozen_.clear();
        restart_node(second);
        break;
      case 1:
        cut({second}, {"desk"});
        thaw_all();
        break;
      case 2:
        kill_driver();
        break;
      default:  // It stays frozen.
        break;
    }
  }

  void fault_in_replay() {
    const int64_t rollbacks = said(rollback);
    kill_a_node();
    await("a rollback", [&] { return said(rollback) > rollbacks; });
    kill_a_node();
  }

  /// The driver is held still for a moment, so that it cannot finish the checkpoint first.
  void fault_in_checkpoint() {
    await("a checkpoint", [&] {
      leash().catch_up();
      send_signal(driver(), SIGSTOP);
      if (is_writing_tensors(out())) return true;
      send_signal(driver(), SIGCONT);
      return false;
    });
    const std::array faults{&ChaosBetweenHosts::kill_a_node, &ChaosBetweenHosts::freeze_a_node,
                            &ChaosBetweenHosts::cut_from_driver, &ChaosBetweenHosts::kill_driver};
    const Process* held = &driver();
    (this->*faults.at(roll(faults.size())))();
    if (&driver() == held) send_signal(driver(), SIGCONT);
  }

  Names at_work_;
  Names frozen_;
};

TEST_F(ChaosBetweenHosts, EveryFaultLeavesTheWeightsOfAnUndisturbedRun) {
  struct Tally {
    int faults = 0;
    int rollbacks = 0;
    std::chrono::duration<double> time{};
  };
  std::map<std::string, Tally> tallies;
  std::vector<Kind> kinds = chosen_kinds();
  const int64_t faults = number_from_environment("TROUPE_CHAOS_FAULTS", std::ssize(kinds));

  begin_job({.nodes = {"one", "two", "three", "four"},
             .patience = std::chrono::seconds(1),
             .replicas = 1 + seed % 2});
  for (int64_t fault = 0; fault < faults; ++fault) {
    // Each round has every kind, in an order of its own.
    if (fault % std::ssize(kinds) == 0) std::ranges::shuffle(kinds, dice);
    const Kind& kind = kinds[fault % kinds.size()];
    const auto start = std::chrono::steady_clock::now();
    Tally& tally = tallies[kind.name];
    try {
      tally.rollbacks += suffer(kind) ? 1 : 0;
    } catch (const std::exception& error) {
      FAIL() << fmt::format("TROUPE_TEST_SEED={}, fault {}, {}: {}", seed, fault + 1, kind.name,
                            error.what());
    }
    ++tally.faults;
    tally.time += std::chrono::steady_clock::now() - start;
  }
  expect_undisturbed_end();

  fmt::print("{:18}{:>8}{:>11}{:>9}\n", "kind", "faults", "went back", "seconds");
  for (const auto& [name, tally] : tallies) {
    fmt::print("{:18}{:8}{:11}{:9.1f}\n", name, tally.faults, tally.rollbacks, tally.time.count());
  }
  fmt::print("TROUPE_TEST_SEED={}: {} faults in {} steps\n", seed, faults, settings().steps);
}

}  // namespace
}  // namespace troupe::test
