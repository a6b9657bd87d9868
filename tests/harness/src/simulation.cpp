#include "troupe/testing/simulation.hpp"

#include <deque>

#include <caf/actor_system_config.hpp>
#include <caf/scheduler/test_coordinator.hpp>
#include <caf/scoped_execution_unit.hpp>
#include <fmt/ranges.h>

#include "rpc/group/group.hpp"
#include "rpc/mailboxes/mailboxes.hpp"
#include "rpc/worker/process.hpp"
#include "simulated_platform.hpp"

namespace troupe::test {

namespace {

/// CAF's scheduler for tests only collects the actors that could run, and its clock stands still.
caf::actor_system_config& with_test_scheduler(caf::actor_system_config& config) {
  return config.set("scheduler.policy", caf::atom("testing"))
      .set("logger.file-verbosity", caf::atom("quiet"))
      .set("logger.console-verbosity", caf::atom("quiet"));
}

}  // namespace

class Simulation::World {
 public:
  struct Process {
    int rank = 0;
    std::shared_ptr<SimulatedPlatform> platform;
    std::shared_ptr<rpc::Runtime> runtime;
    std::string fate;  ///< Empty while it runs.
    bool has_joined = false;

    NodeId node() const { return platform->node(); }
    bool is_member() const { return !runtime->is_stopped() && runtime->group->is_admitted(); }
  };

  explicit World(SimulationOptions options) : options_(std::move(options)) {
    if (options_.workers < 1 || options_.workers > rpc::max_workers) {
      throw InputError("a simulation cannot have {} workers; it takes from 1 to {}",
                       options_.workers, rpc::max_workers);
    }
  }

  SimulationResult run(const std::function<void()>& work) {
    if (!processes_.empty()) throw Error("a simulation runs only once");
    work_ = work;
    rpc::seed_scopes(options_.seed);
    const Process& first = start(0);
    timeline_.run(
        rpc::Time() + std::min<rpc::Duration>(options_.time_limit, std::chrono::years(50)),
        [&] { return !first.fate.empty(); });
    result_.time = std::chrono::floor<rpc::Duration>(timeline_.now().time_since_epoch());
    if (first.fate.empty()) error_ = std::make_exception_ptr(Error(describe_standstill()));
    const std::exception_ptr error = error_;
    SimulationResult result = result_;
    shut_down();
    if (error) std::rethrow_exception(error);
    return result;
  }

  /// As rank 0 does, it kills the process that had the rank before.
  Process& start(int rank) {
    if (Process* old = latest(rank)) end(*old, "it was replaced", true);
    Process& process = processes_.emplace_back(
        Process{rank, std::make_shared<SimulatedPlatform>(surroundings_, processes_.size() + 1)});
    process.runtime = rpc::make_worker(options_.worker_options, process.platform);
    process.platform->worker = process.runtime;
    process.platform->start_agent(process.runtime);
    timeline_.post(timeline_.now() + timeline_.draw_delay(50 * options_.latency),
                   [this, &process] { run_main(process); });
    return process;
  }

  void kill(int rank) {
    if (rank == 0) throw InputError("kill: a simulation cannot go on without rank 0");
    note(fmt::format("rank {} is killed", rank));
    end(existing(rank), "it was killed", true);
  }

  void isolate(int rank) {
    note(fmt::format("rank {} is isolated", rank));
    network_.isolate(existing(rank).node());
  }

  void cut(int rank, int other) {
    note(fmt::format("the link between ranks {} and {} is cut", rank, other));
    network_.silence(existing(rank).node(), existing(other).node());
  }

  std::vector<WorkerReport> status() const {
    std::vector<WorkerReport> reports;
    for (const Process& process : processes_) {
      if (process.is_member()) reports.push_back(rpc::describe_worker(*process.runtime, SIZE_MAX));
    }
    return reports;
  }

 private:
  // -- Processes ---------------------------------------------------------------------------------

  Process* latest(int rank) {
    const auto found =
        std::ranges::find(processes_.rbegin(), processes_.rend(), rank, &Process::rank);
    return found == processes_.rend() ? nullptr : &*found;
  }

  Process& existing(int rank) {
    if (Process* process = latest(rank)) return *process;
    throw InputError("the simulation has no rank {}", rank);
  }

  void run_main(Process& process) try {
    if (!process.fate.empty()) return;
    const rpc::UseRuntime use(process.runtime);
    enter_group(process);
    if (process.rank == 0) plan_faults();
    const UseRandomKey key(rpc::main_random_key(*process.runtime));
    work_();
    process.has_joined = true;
    const std::shared_ptr<rpc::Group> group = process.runtime->group;
    process.runtime->run_on_agent([group] { group->termination().join(); });
    const rpc::JobOutcome outcome = group->termination().outcome().wait();
    if (process.rank == 0) result_.failures = rpc::describe(outcome);
    end(process, "it has exited", false);
  } catch (...) {
    if (!process.fate.empty()) return;
    if (process.rank == 0) error_ = std::current_exception();
    note(fmt::format("rank {} exits with an error: {}", process.rank, current_error()));
    end(process, "it exited with status 1", false);
  }

  void enter_group(const Process& process) {
    const std::vector<std::string>& names = options_.worker_options.names;
    const int rank = process.rank;
    const auto address = [](NodeId node) {
      return HostPort{"simulated", static_cast<uint16_t>(node)};
    };
    const rpc::Member self{{rank < std::ssize(names) ? names[rank] : fmt::format("worker{}", rank),
                            rank, address(process.node())},
                           process.node()};
    const NodeId first = processes_.front().node();
    if (rank != 0) network_.connect(self.node, first);
    process.runtime->run_on_agent([=, group = process.runtime->group, size = options_.workers] {
      rank == 0 ? group->convene(self, size, true)
                : group->enlist({self, size}, first, address(first));
    });
    process.runtime->group->admitted().result();
  }

  void end(Process& process, const std::string& fate, bool is_killed) {
    if (!process.fate.empty()) return;
    process.fate = fate;
    process.runtime->stop();
    process.runtime->group->stop();
    network_.remove(process.node(), is_killed);
  }

  // Everything that still waits is unwound, so that no thread and no actor is left.
  void shut_down() {
    is_over_ = true;
    timeline_.post(timeline_.now(), [this] {
      timeline_.interrupt_waits();
      for (Process& process : processes_) end(process, "the simulation has ended", true);
    });
    timeline_.run(rpc::Time::max(), [] { return false; });
    for (const Process& process : processes_) process.platform->detach();
  }

  // -- Faults ------------------------------------------------------------------------------------

  void plan_faults() {
    const Faults& faults = options_.faults;
    const auto plan = [&](int count, const std::function<void()>& strike) {
      const Timeline::Delay span = faults.within;
      for (int i = 0; i < count; ++i) {
        timeline_.post(timeline_.now() + Timeline::Delay(timeline_.draw(span.count() + 1)),
                       [=, this] {
                         if (!is_over_) strike();
                       });
      }
    };
    const int others = options_.workers - 1;
    const auto victim = [this, others] { return 1 + static_cast<int>(timeline_.draw(others)); };
    plan(faults.crashes, [this] { crash_an_actor(); });
    plan(others >= 1 ? faults.kills : 0, [=, this] { kill(victim()); });
    plan(others >= 1 ? faults.isolations : 0, [=, this] { isolate(victim()); });
    plan(others >= 2 ? faults.cuts : 0, [=, this] {
      const int rank = victim();
      cut(rank, 1 + (rank + static_cast<int>(timeline_.draw(others - 1))) % others);
    });
  }

  void crash_an_actor() {
    std::vector<std::shared_ptr<rpc::Mailbox>> supervised;
    for (const Process& process : processes_) {
      std::ranges::copy_if(process.runtime->mailboxes->all(), std::back_inserter(supervised),
                           [](const auto& mailbox) { return mailbox->handle().is_supervised; });
    }
    if (supervised.empty()) return;
    rpc::Mailbox& victim = *supervised[timeline_.draw(supervised.size())];
    if (victim.kill(0, "a simulated crash"))
      note(fmt::format("the actor '{}' crashes", victim.handle().name));
  }

  // -- CAF ---------------------------------------------------------------------------------------

  /// Turns what CAF's scheduler and clock have collected into events.
  void collect_from_caf() {
    auto& clock = scheduler_->clock();
    clock.current_time = timeline_.now();
    clock.trigger_expired_timeouts();
    if (!clock.schedule().empty() && !is_over_ &&
        std::exchange(caf_alarm_, clock.schedule().begin()->first) !=
            clock.schedule().begin()->first) {
      timeline_.post(caf_alarm_, [] {});
    }
    for (; !scheduler_->jobs.empty(); scheduler_->jobs.pop_front()) {
      timeline_.post(timeline_.now() + timeline_.draw_delay(surroundings_.longest_turn),
                     [this, job = scheduler_->jobs.front()] { run_turn(job); });
    }
  }

  void run_turn(caf::resumable* job) {
    caf::scoped_execution_unit unit(&system_);
    scheduler_->clock().current_time = timeline_.now();
    if (job->resume(&unit, 1) == caf::resumable::resume_later) {
      scheduler_->jobs.push_back(job);
    } else {
      intrusive_ptr_release(job);
    }
  }

  // -- Reporting ---------------------------------------------------------------------------------

  void note(const std::string& line) {
    const std::chrono::duration<double> time = timeline_.now().time_since_epoch();
    result_.log.push_back(fmt::format("{:.6f} s: {}", time.count(), line));
  }

  std::string describe_standstill() {
    for (const Process& process : processes_) {
      if (!process.is_member()) continue;
      if (!process.has_joined) note(fmt::format("rank {} has not finished its work", process.rank));
      const std::string work = rpc::unfinished_work(*process.runtime);
      if (!work.empty()) note(fmt::format("rank {} waits for {}", process.rank, work));
    }
    return fmt::format(
        "the simulation with seed {} is stuck, and does not end within its time_limit of {} s:\n{}",
        options_.seed, std::chrono::duration<double>(options_.time_limit).count(),
        fmt::join(result_.log, "\n"));
  }

  SimulationOptions options_;
  caf::actor_system_config config_;
  caf::actor_system system_{with_test_scheduler(config_)};
  caf::scheduler::test_coordinator* scheduler_ =
      &dynamic_cast<caf::scheduler::test_coordinator&>(system_.scheduler());
  rpc::Time caf_alarm_;
  std::deque<Process> processes_;  // By node, from 1.
  Timeline timeline_{options_.seed, [this] { collect_from_caf(); }};
  Network network_{timeline_, options_.latency, options_.worker_options.node.patience,
                   [this](NodeId node, caf::message message) {
                     processes_[node - 1].platform->deliver("", std::move(message));
                   }};
  Surroundings surroundings_{timeline_,
                             network_,
                             system_,
                             Timeline::Delay(options_.latency) / 10,
                             [this](int rank) { start(rank); },
                             [this](int rank) { return existing(rank).fate; },
                             [this](NodeId node, const std::string& line) {
                               note(fmt::format("rank {}: {}", processes_[node - 1].rank, line));
                             }};
  std::function<void()> work_;
  SimulationResult result_;
  std::exception_ptr error_;
  bool is_over_ = false;
};

Simulation::Simulation(SimulationOptions options)
    : world_(std::make_unique<World>(std::move(options))) {}
Simulation::~Simulation() = default;

SimulationResult Simulation::run(const std::function<void()>& work) { return world_->run(work); }
void Simulation::kill(int rank) { world_->kill(rank); }
void Simulation::isolate(int rank) { world_->isolate(rank); }
void Simulation::cut(int rank, int other) { world_->cut(rank, other); }
void Simulation::start(int rank) {
  if (rank < 1) throw InputError("start: only a rank from 1 on can be started again");
  world_->start(rank);
}
std::vector<WorkerReport> Simulation::status() const { return world_->status(); }

}  // namespace troupe::test
