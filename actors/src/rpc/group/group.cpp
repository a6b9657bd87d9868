#include "troupe/actors/rpc/group.hpp"

#include <cstdlib>

#include "cluster/node_process.hpp"
#include "node/endpoint.hpp"
#include "rpc/calls/functions.hpp"
#include "rpc/group/membership.hpp"

namespace troupe::rpc {
namespace {

template <Message... Ts>
void add_built_in_messages() {
  using troupe::detail::Decoder;
  (actors::decoders().add_built_in(std::string(Ts::message_name), Decoder::of<Ts>()), ...);
}

void add_built_ins() {
  add_built_in_messages<Call, Reply, Deferred, AddHold, DropHold, EnterContext, EndContext, Enlist,
                        Roster, Report>();
  add_operations();
  add_reference_functions();
  add_backward_functions();
  add_optimizer_functions();
  add_actor_functions();
}

struct CurrentMembership {
  std::mutex mutex;
  std::shared_ptr<Membership> membership;

  static CurrentMembership& get() {
    static auto* const current =
        new CurrentMembership;  // Never destroyed: a call that exits would wait for itself.
    return *current;
  }

  static std::shared_ptr<Membership> exchange(std::shared_ptr<Membership> next) {
    const std::scoped_lock lock(get().mutex);
    return std::exchange(get().membership, std::move(next));
  }

  static std::shared_ptr<Membership> share() {
    const std::scoped_lock lock(get().mutex);
    return get().membership;
  }
};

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

}  // namespace

void init(const Options& options) {
  if (runtime_if_any()) throw Error("RPC has been initialized already");
  if (options.concurrency < 1)
    throw InputError("the concurrency is {}, but must be at least 1", options.concurrency);
  const Placement place = find_placement(options, process_environment);
  check_process(options, place);
  static std::once_flag once;
  std::call_once(once, add_built_ins);

  const auto membership = std::make_shared<Membership>(options, place);
  membership->barrier();
  CurrentMembership::exchange(membership);
  // Ends RPC in a program that never joins. Registered this late, the handler runs before the
  // static objects that the node uses are destroyed.
  [[maybe_unused]] static const int at_exit = std::atexit([] {
    if (!is_serving()) CurrentMembership::exchange(nullptr);
  });
}

std::vector<std::string> join() {
  expect_own_thread("join");
  const auto membership = CurrentMembership::share();
  if (!membership) return {};
  std::vector<std::string> losses = membership->join();
  CurrentMembership::exchange(nullptr);
  return losses;
}

void leave() {
  expect_own_thread("leave");
  CurrentMembership::exchange(nullptr);
}

void barrier() {
  expect_own_thread("barrier");
  runtime();
  if (const auto membership = CurrentMembership::share()) membership->barrier();
}

Worker self() { return runtime()->self(); }

std::vector<Worker> workers() {
  const auto worker = runtime();
  std::vector<Worker> all;
  for (const Member& member : worker->mail.members()) all.push_back(member.worker);
  return all;
}

Census census() {
  const auto worker = runtime();
  return {worker->calls.count(), worker->contexts.count(), worker->objects.count()};
}

}  // namespace troupe::rpc
