// The functions of `troupe/actors/rpc/group.hpp`.

#include <cstdlib>

#include "cluster/node_process.hpp"
#include "rpc/calls/calling.hpp"
#include "rpc/group/group.hpp"
#include "rpc/worker/process.hpp"

namespace troupe::rpc {
namespace {

/// A child process that this program has started runs `main` from the top, either as a cluster's
/// node or as one RPC worker. Throws if calling `init` now does not fit that role.
void check_process(const Options& options, const Placement& place) {
  if (process_environment(NodeProcess::ready_variable)) {
    throw Error(
        "this process was started as a Cluster's node, but calls rpc::init; have main call "
        "rpc::run instead");
  }
  const bool was_started = process_environment(rank_variable).has_value();
  const bool starts_itself = place.starts_others && place.world_size > 1 && !options.arguments;
  static std::atomic<bool> has_run = false;
  if ((was_started || starts_itself) && has_run.exchange(true)) {
    throw Error(
        "a program that starts its own workers can call rpc::init only once; to call it again, "
        "give each process a rank");
  }
  if (was_started) take_program_name();
}

void expect_own_thread(std::string_view operation) {
  if (is_serving()) {
    throw Error(
        "{}: a remote call, a continuation or an actor cannot do this; it would wait for itself",
        operation);
  }
}

Future<void> departure_of(int rank, const WorkerEvents& events) {
  return events.next().then([=](const Future<Worker>& event) {
    // The events end when this worker itself has left.
    const bool is_gone = event.error() || (event.wait().rank == rank && !event.wait().is_live());
    return is_gone ? Future<void>(AnyFuture::ready()) : departure_of(rank, events);
  });
}

}  // namespace

void init(const Options& options) {
  if (runtime_if_any()) throw Error("RPC has been initialized already");
  const Placement place = find_placement(options, process_environment);
  check_process(options, place);
  const auto process = std::make_shared<WorkerProcess>(options);
  process->enter(place);
  WorkerProcess::set_current(process);
  // Ends RPC in a program that never joins. Registered this late, the handler runs before the
  // static objects that the node uses are destroyed.
  [[maybe_unused]] static const int at_exit = std::atexit([] {
    if (!is_serving()) WorkerProcess::set_current(nullptr);
  });
}

std::vector<std::string> join() {
  expect_own_thread("join");
  const auto process = WorkerProcess::current();
  if (!process) return {};
  std::vector<std::string> losses = process->join();
  WorkerProcess::set_current(nullptr);
  return losses;
}

void leave() {
  expect_own_thread("leave");
  WorkerProcess::set_current(nullptr);
}

void barrier() {
  expect_own_thread("barrier");
  const auto worker = runtime();
  const Future<void> passed = [&] {
    const AnyPromise promise("barrier: RPC has ended");
    worker->run_on_agent(
        [group = worker->group, promise] { group->termination().barrier(promise); });
    return Future<void>(promise.future());
  }();
  passed.wait();
}

Worker self() { return runtime()->self(); }

std::vector<Worker> workers() {
  const auto worker = runtime();
  std::vector<Worker> all;
  for (const Member& member : worker->mail.members()) all.push_back(member.worker);
  return all;
}

std::vector<Worker> live_workers() {
  std::vector<Worker> all = workers();
  std::erase_if(all, [](const Worker& worker) { return worker.state != Worker::State::up; });
  return all;
}

Future<Worker> add_worker() { return Future<Worker>(call_async(0, "troupe.group.add")); }

Future<void> remove_worker(int rank) {
  const auto worker = runtime();
  if (rank == 0) throw InputError("remove_worker: the group cannot do without rank 0");
  const WorkerEvents events;
  if (!worker->mail.is_live(worker->mail.resolve(rank))) return Future<void>(AnyFuture::ready());
  return Future<void>(request(*worker, 0, {"troupe.group.remove", {rank}}, {.is_internal = true}))
      .then([=] { return departure_of(rank, events); });
}

Census census() {
  const auto worker = runtime();
  return {worker->calls.count(), worker->contexts.count(), worker->objects.count()};
}

}  // namespace troupe::rpc
