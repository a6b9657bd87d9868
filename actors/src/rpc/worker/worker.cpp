#include "rpc/worker/worker.hpp"

#include <fmt/ranges.h>

#include "node/endpoint.hpp"
#include "rpc/calls/functions.hpp"
#include "rpc/group/group.hpp"
#include "rpc/mailboxes/directory.hpp"
#include "rpc/mailboxes/mailboxes.hpp"
#include "rpc/mailboxes/monitors.hpp"
#include "rpc/messaging/broadcasts.hpp"
#include "rpc/messaging/channels.hpp"

namespace troupe::rpc {
namespace {

template <Message... Ts>
void add_built_in_messages() {
  using troupe::detail::Decoder;
  (actors::decoders().add_built_in(std::string(Ts::message_name), Decoder::of<Ts>()), ...);
}

void add_built_ins() {
  add_built_in_messages<Call, Reply, Deferred, GpuRoute, AddHold, DropHold, EnterContext,
                        EndContext, TraceBatch>();
  add_built_in_messages<Deliver, Taken, Unanswered, Withdraw, CycleProbe, EndBroadcast>();
  add_built_in_messages<Enlist, Dismissal, LinkProbe, LinkReport, LinkLost, Roster, RosterConfirmed,
                        Departure, TreeNews, Arrival, EndBarrier, AwaitRest, AtRest, Goodbye>();
  add_operations();
  add_reference_functions();
  add_backward_functions();
  add_optimizer_functions();
  add_broadcast_functions();
  add_actor_functions();
  add_directory_functions();
  add_group_functions();
}

void check_settings(const Options& options) {
  const auto expect_at_least = [](const char* name, int64_t value, int64_t least) {
    if (value < least)
      throw InputError("the {} is {}, but must be at least {}", name, value, least);
  };
  expect_at_least("concurrency", options.concurrency, 1);
  expect_at_least("number of restarts", options.restarts, 0);
  expect_at_least("size of a mailbox", options.mailbox_bytes, 1);
}

}  // namespace

std::shared_ptr<Runtime> make_worker(const Options& options, std::shared_ptr<Platform> platform) {
  check_settings(options);
  static std::once_flag once;
  std::call_once(once, add_built_ins);

  auto runtime = std::make_shared<Runtime>(options, std::move(platform));
  runtime->broadcasts = std::make_shared<Broadcasts>(*runtime);
  runtime->channels = std::make_shared<Channels>(*runtime);
  runtime->mailboxes = std::make_shared<Mailboxes>(*runtime);
  runtime->monitors = std::make_shared<Monitors>(*runtime);
  runtime->directory = std::make_shared<Directory>(*runtime);
  runtime->group = std::make_shared<Group>(*runtime);
  // Actors are killed first, so that none fails of what the other parts do next.
  runtime->add_observer(runtime->mailboxes);
  runtime->add_observer(runtime->channels);
  runtime->add_observer(runtime->broadcasts);
  runtime->add_observer(runtime->directory);
  return runtime;
}

uint64_t main_random_key(const Runtime& runtime) {
  const WorkerId self = runtime.mail.self();
  return self == 0 ? runtime.options.seed : random_key(runtime.options.seed, fmt::to_string(self));
}

WorkerReport describe_worker(Runtime& runtime, size_t most_actors) {
  const Worker self = runtime.self();
  WorkerReport report{self.name, self.address, self.restarts};
  for (const Member& member : runtime.mail.members()) {
    if (member.worker.state != Worker::State::left) report.group.push_back(member.worker.address);
  }
  std::tie(report.actor_count, report.actors) = runtime.mailboxes->statuses(most_actors);
  return report;
}

std::string unfinished_work(Runtime& runtime) {
  constexpr size_t most_listed = 5;
  std::vector<std::string> work = runtime.channels->awaited();
  for (const std::string& call : runtime.calls.awaited()) work.push_back("the call of " + call);
  if (const size_t count = work.size(); count > most_listed) {
    work.resize(most_listed);
    work.push_back(fmt::format("{} more", count - most_listed));
  }
  if (const int busy = runtime.executor.busy_threads(); busy > 0)
    work.push_back(fmt::format("{} running function{}", busy, busy == 1 ? "" : "s"));
  if (work.empty() && !runtime.activity->is_at_rest()) return "an actor's continuation";
  return fmt::format("{}", fmt::join(work, ", "));
}

void add_group_functions() {
  add_agent_function("group.add", [] { return runtime()->group->coordinator()->add_worker(); });
  add_agent_function("group.remove",
                     [](int rank) { runtime()->group->coordinator()->remove_worker(rank); });
  add_agent_function("group.unfinished", [] { return unfinished_work(*runtime()); });
  add_agent_function("group.awaits", [](WorkerId leaving) {
    const auto worker = runtime();
    return worker->channels->has_messages_at(leaving) || !worker->calls.awaited(leaving).empty() ||
           worker->gpu_routes.awaits_loans(leaving);
  });
}

}  // namespace troupe::rpc
