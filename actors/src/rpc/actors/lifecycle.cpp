#include "rpc/actors/lifecycle.hpp"

#include "limits/limits.hpp"
#include "limits/spawn_scope.hpp"
#include "rpc/calls/calling.hpp"
#include "rpc/calls/functions.hpp"
#include "rpc/mailboxes/directory.hpp"
#include "rpc/mailboxes/mailboxes.hpp"
#include "rpc/mailboxes/monitors.hpp"
#include "troupe/actors/caf/actor.hpp"

namespace troupe::rpc {
namespace {

std::shared_ptr<Mailbox> mailbox_for(Runtime& runtime, const ActorStart& start) {
  if (start.generation > 0) {
    if (auto mailbox = runtime.mailboxes->find(start.mailbox)) return mailbox;
    throw ActorError("the actor's supervisor has ended");
  }
  if (start.mailbox.empty())
    return runtime.mailboxes->open(fmt::format("#{}", runtime.mail.new_id()));
  if (runtime.directory->contains(start.mailbox))
    throw InputError("there is an actor called '{}' already", start.mailbox);
  // A restarted parent may be quicker than the end of its predecessor's child.
  if (const auto holder = runtime.mailboxes->find(start.mailbox);
      holder && start.parent && may_block() && holder->is_child_of_predecessor(*start.parent)) {
    holder->kill(0, "its parent has ended");
    holder->ending_of(0).wait();
  }
  return runtime.mailboxes->open(start.mailbox);
}

Future<Ending> ending_of_instance(const Instance& instance) {
  const auto worker = runtime();
  if (const auto mailbox = worker->mailboxes->find(instance.mailbox))
    return mailbox->ending_of(instance.id);
  return ready(
      worker->mailboxes->last_ending(instance.mailbox).value_or(Ending{"it has ended", true}));
}

Future<Ending> ending_of_name(const std::string& name) {
  const auto worker = runtime();
  if (auto ending = worker->directory->ending_of(name)) return *std::move(ending);
  if (const auto mailbox = worker->mailboxes->find(name)) return mailbox->ending_of(0);
  return ready(worker->mailboxes->last_ending(name).value_or(
      Ending{"it had ended long before, or never ran"}));
}

ActorHandle handle_called(const std::string& name) {
  const auto worker = runtime();
  const bool is_supervised = worker->directory->contains(name);
  if (!is_supervised && !worker->mailboxes->find(name))
    throw InputError(worker->mailboxes->describe_absence(name));
  return {rank_of(worker->mail.self()), name, is_supervised};
}

/// This worker's half of a link. Returns the instance that is now linked to `other`.
AnyFuture link_to_instance(const std::string& key, const Instance& other) {
  const auto worker = runtime();
  const auto mailbox = worker->mailboxes->find(key);
  const auto link = [=](const AnyFuture&) {
    const auto [id, actor] = mailbox ? mailbox->running() : std::pair<Id, caf::actor>();
    if (!actor) throw ActorError("link_with: the other actor has ended");
    caf::actor_cast<Actor*>(actor)->link_to(runtime()->monitors->stand_in(other));
    return ready(Instance{key, id});
  };
  return (mailbox ? mailbox->when_attached() : AnyFuture::ready()).chain(link);
}

}  // namespace

RunningActor::RunningActor(Mailbox& mailbox, Id instance, Construction& construction)
    : mailbox(&mailbox), instance(instance), construction(&construction) {}

RunningActor::RunningActor(Mailbox& mailbox, Id instance, const caf::abstract_actor& actor)
    : mailbox(&mailbox), instance(instance), actor_(&actor) {}

RunningActor::~RunningActor() {
  current_ = outer_;
  wait_observer = outer_observer_;
}

// An actor that is ending already may finish its `on_exit`.
void RunningActor::begin_wait(const AnyPromise& interrupt) const {
  if (actor_ == nullptr || !actor_->getf(caf::abstract_actor::is_shutting_down_flag))
    mailbox->begin_wait(interrupt);
}

Value detail::start_actor(const Value& start, const std::string& type, bool is_detached,
                          const Spawner& spawn) {
  const auto worker = runtime();
  const auto details = start.as<ActorStart>();
  const bool has_thread = is_detached && worker->platform->detaches_actors();
  if (has_thread) actors::require_threads(1);
  const actors::SpawnScope scope;
  const auto mailbox = mailbox_for(*worker, details);
  const Id instance = mailbox->begin(details, type);
  try {
    if (details.parent) worker->monitors->bind(*mailbox, instance, *details.parent);
    Construction construction{&details.saved, is_detached};
    const RunningActor running(*mailbox, instance, construction);
    mailbox->attach(instance, spawn(worker->platform->system(), has_thread));
  } catch (...) {
    end_instance(*worker, *mailbox, instance, {current_error(), true});
    throw;
  }
  return Instance{mailbox->key(), instance};
}

Future<ActorHandle> detail::spawn_actor(const Callee& callee, const std::string& type,
                                        const std::string& name, List arguments, bool is_child) {
  if (is_supervised_key(name)) throw InputError("spawn: the name '{}' is reserved", name);
  ActorStart start{name};
  if (is_child) {
    if (RunningActor::current() == nullptr)
      throw Error("spawn_child: only the actor itself can do this");
    start.parent = RunningActor::current()->identity();
  }
  arguments.insert(arguments.begin(), start);
  const AnyFuture request = request_of(*runtime(), callee, {type, std::move(arguments)});
  const AnyPromise handle;
  handle.future().report_if_unheard("the start of an actor");
  request.on_ready([handle](const AnyFuture& started) {
    handle.follow([&] {
      const auto instance = Future<Instance>(started).wait();
      return ready(ActorHandle{rank_of(instance.worker()), instance.mailbox});
    });
  });
  return Future<ActorHandle>(handle.future());
}

Ending end_instance(Runtime& runtime, Mailbox& mailbox, Id instance, Ending ending) {
  ending = mailbox.true_ending(std::move(ending));
  runtime.mailboxes->retire(mailbox, ending);
  Monitors::unbind(mailbox.end(ending), instance);
  if (!mailbox.handle().is_supervised) mailbox.close(ending.reason);
  return ending;
}

void crash(Runtime& runtime, Mailbox& mailbox, Id instance, const std::string& error) {
  // A supervisor reports the failure itself, with what it does about it.
  if (mailbox.kill(instance, error) && !mailbox.handle().is_supervised)
    runtime.log(fmt::format("the actor '{}' has failed: {}", mailbox.handle().name, error));
}

void add_actor_functions() {
  add_agent_function("actor.watch", ending_of_instance);
  add_agent_function("actor.ended", ending_of_name);
  add_agent_function("actor.find", handle_called);
  add_agent_function("actor.link", link_to_instance);
}

}  // namespace troupe::rpc
