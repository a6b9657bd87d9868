#include "rpc/worker/process.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "net/socket.hpp"
#include "rpc/group/group.hpp"
#include "rpc/worker/worker.hpp"
#include "troupe/actors/active_jobs.hpp"

namespace troupe::rpc {
namespace {

std::vector<std::string> own_arguments() {
  std::ifstream file("/proc/self/cmdline");
  std::vector<std::string> words;
  for (std::string word; std::getline(file, word, '\0');) words.push_back(word);
  return {words.begin() + (words.empty() ? 0 : 1), words.end()};
}

std::string name_for(const Options& options, int rank) {
  if (!options.name.empty()) return options.name;
  if (rank == Enlist::any_rank) return "";
  return rank < std::ssize(options.names) ? options.names[rank] : fmt::format("worker{}", rank);
}

/// Waits until rank 0 listens, and returns the local address from which rank 0 is reached.
std::string await_rendezvous(const HostPort& rendezvous, const Options& options) {
  const auto deadline = std::chrono::steady_clock::now() +
                        std::min<Duration>(options.startup, std::chrono::years(100));
  while (true) {
    try {
      return actors::host_towards(rendezvous, std::min(options.node.patience, options.startup));
    } catch (const Error& error) {
      if (std::chrono::steady_clock::now() > deadline) {
        throw NodeError("rank 0 did not come to {} within {} s: {}", rendezvous,
                        std::chrono::duration<double>(options.startup).count(), error.what());
      }
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
}

struct CurrentProcess {
  std::mutex mutex;
  std::shared_ptr<WorkerProcess> process;

  static CurrentProcess& get() {
    // Never destroyed: a call that exits would wait for itself.
    static auto* const current = new CurrentProcess;
    return *current;
  }
};

/// For the agent, before it serves anything.
void make_current(const std::shared_ptr<Runtime>& runtime, ActiveJobs& status) {
  const uint64_t seed = runtime->options.seed;
  const WorkerId self = runtime->mail.self();
  seed_scopes(random_key({seed, static_cast<uint64_t>(self)}));
  set_process_runtime(runtime);
  status.describe_worker_with([worker = std::weak_ptr(runtime)] {
    const auto kept = worker.lock();
    return kept ? std::optional(describe_worker(*kept)) : std::nullopt;
  });
}

}  // namespace

std::shared_ptr<WorkerProcess> WorkerProcess::current() {
  const std::scoped_lock lock(CurrentProcess::get().mutex);
  return CurrentProcess::get().process;
}

void WorkerProcess::set_current(std::shared_ptr<WorkerProcess> process) {
  const std::scoped_lock lock(CurrentProcess::get().mutex);
  CurrentProcess::get().process.swap(process);
}

WorkerProcess::WorkerProcess(const Options& options)
    : node_(std::make_unique<Node>(options.node)),
      platform_(std::make_shared<NodePlatform>(*node_)),
      runtime_(make_worker(options, platform_)) {}

void WorkerProcess::enter(const Placement& place) {
  const Options& options = runtime_->options;
  if (place.rank == 0 && !options.trace.empty())
    runtime_->tracer.write_to(options.trace, name_for(options, 0));
  const AnyFuture admitted = runtime_->group->admitted();
  const AnyPromise is_current;
  admitted.observe([this, is_current](const AnyFuture& done) {
    if (!done.has_failed()) make_current(runtime_, node_->active_jobs());
    is_current.set({});
  });
  platform_->start_agent(runtime_);
  place.rank == 0 ? convene(place) : enlist(place);
  is_current.future().result();
  admitted.result();
  set_process_key(main_random_key(*runtime_));

  const std::vector<Member> members = runtime_->mail.members();
  for (const auto& [name, map] : options.device_maps) {
    if (std::ranges::count(members, name,
                           [](const Member& member) { return member.worker.name; }) == 0)
      throw InputError("there is a device map for '{}', but no such worker", name);
  }
}

// The clean-up runs on a thread of its own, so that it can be abandoned, and because this may run
// at exit, when CAF's state for the main thread is gone.
WorkerProcess::~WorkerProcess() {
  if (!node_) return;
  set_process_runtime(nullptr);
  std::packaged_task<void()> end([runtime = runtime_, node = std::move(node_)]() mutable {
    runtime->stop();
    node.reset();
  });
  const std::future<void> ended = end.get_future();
  std::thread thread(std::move(end));
  if (ended.wait_for(std::chrono::seconds(3)) == std::future_status::ready) {
    thread.join();
  } else {
    thread.detach();
    // Some calls are still running. Static destructors would free what they use, or wait for them,
    // so the process exits without running those destructors.
    ::on_exit(
        [](int status, void*) {
          std::fflush(nullptr);
          std::_Exit(status);
        },
        nullptr);
  }
  platform_->take_children();
}

Member WorkerProcess::listen(const HostPort& address, int rank) {
  return {{name_for(runtime_->options, rank), rank, node_->listen(address)}, node_->id()};
}

void WorkerProcess::convene(const Placement& place) {
  const Options& options = runtime_->options;
  const HostPort& meeting = place.rendezvous;
  Member self = listen({options.host.empty() ? meeting.host : options.host, meeting.port}, 0);
  self.worker.address.host = meeting.host;
  platform_->set_launch(options.arguments ? *options.arguments : own_arguments(),
                        {fmt::format("{}={}", world_size_variable, place.world_size),
                         fmt::format("{}={}", rendezvous_variable, self.worker.address)});
  runtime_->run_on_agent([group = runtime_->group, self, place] {
    group->convene(self, place.world_size, place.starts_others);
  });
}

void WorkerProcess::enlist(const Placement& place) {
  const Options& options = runtime_->options;
  const std::string route = await_rendezvous(place.rendezvous, options);
  Member self = listen({options.host.empty() ? route : options.host}, place.rank);
  // A wildcard is no address to give to the others.
  if (options.host == "0.0.0.0" || options.host == "::") self.worker.address.host = route;
  const NodeId coordinator = node_->connect(place.rendezvous);
  runtime_->run_on_agent([group = runtime_->group, self, place, coordinator] {
    group->enlist({self, place.world_size}, coordinator, place.rendezvous);
  });
}

std::vector<std::string> WorkerProcess::join() {
  const std::scoped_lock lock(joining_);
  if (!node_) return {};
  runtime_->run_on_agent([group = runtime_->group] { group->termination().join(); });
  JobOutcome outcome = runtime_->group->termination().outcome().wait();
  set_process_runtime(nullptr);
  runtime_->stop();
  node_.reset();
  await_children(outcome);
  return describe(outcome);
}

void WorkerProcess::await_children(JobOutcome& outcome) {
  // Every worker exits with 1 after a failure of the job, which then says nothing about that
  // worker.
  const bool has_failed = !outcome.losses.empty() || !outcome.failures.empty();
  for (const auto& [rank, child] : platform_->take_children()) {
    const std::optional<Member> member = runtime_->mail.member(rank);
    Worker worker = member ? member->worker : Worker{.state = Worker::State::left};
    // One that is lost, or never came, and runs on may be frozen, and will be killed.
    const bool has_left = worker.state == Worker::State::left && member && member->node != 0;
    if (!worker.is_live() && !has_left && child->fate().empty()) continue;
    const ChildProcess::End& end = child->await_end();
    const auto loss = std::ranges::find(outcome.losses, rank, &Worker::rank);
    if (loss != outcome.losses.end()) {
      loss->cause = end.description;
    } else if (worker.is_live() && !end.is_clean && !has_failed) {
      worker.state = Worker::State::lost;
      worker.cause = end.description;
      outcome.losses.push_back(worker);
    }
  }
}

std::vector<std::string> describe(const JobOutcome& outcome) {
  std::vector<std::string> lines;
  std::ranges::transform(outcome.losses, std::back_inserter(lines), describe_loss);
  std::ranges::copy(outcome.failures, std::back_inserter(lines));
  return lines;
}

}  // namespace troupe::rpc
