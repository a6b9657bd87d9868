#include "rpc/mailboxes/monitors.hpp"

#include <caf/attachable.hpp>
#include <caf/event_based_actor.hpp>

#include "rpc/calls/calling.hpp"
#include "rpc/mailboxes/mailboxes.hpp"

namespace troupe::rpc {
namespace {

/// Its end comes as an exit message from nobody. Those of its links mean nothing to it, since the
/// real actor is linked to proxies on its own worker.
class Proxy final : public caf::event_based_actor {
 public:
  using event_based_actor::event_based_actor;

  caf::behavior make_behavior() override {
    set_exit_handler([this](caf::exit_msg& message) {
      if (!message.source) quit(std::move(message.reason));
    });
    return {[](Wake) {}};
  }
};

/// A monitor of CAF's that kills, where the usual one sends a message that the actor may ignore.
class ParentMonitor final : public caf::attachable {
 public:
  struct Key {
    static constexpr size_t token_type = 100;
    Id instance;
  };

  ParentMonitor(std::weak_ptr<Mailbox> child, Id instance)
      : child_(std::move(child)), instance_(instance) {}

  void actor_exited(const caf::error& /*reason*/, caf::execution_unit* /*unit*/) override {
    if (const auto child = child_.lock()) child->kill(instance_, "its parent has ended");
  }

  bool matches(const token& what) override {
    return what.subtype == Key::token_type &&
           static_cast<const Key*>(what.ptr)->instance == instance_;
  }

 private:
  std::weak_ptr<Mailbox> child_;
  Id instance_;
};

}  // namespace

// CAF's errors are codes, so the text travels as the error's context.
caf::error exit_reason_of(const Ending& ending) {
  if (ending.is_failure) return caf::make_error(caf::sec::runtime_error, ending.reason);
  if (ending.reason != was_stopped) return {};
  const caf::error stop = caf::exit_reason::user_shutdown;
  return {stop.code(), stop.category(), caf::make_message(ending.reason)};
}

bool is_orderly_stop(const caf::error& reason) {
  return reason == caf::exit_reason::user_shutdown && !reason.context().empty();
}

Ending ending_from(const caf::error& reason) {
  if (!reason || reason == caf::exit_reason::normal) return {"it quit"};
  if (reason == caf::exit_reason::user_shutdown) return {was_stopped};
  const caf::message& context = reason.context();
  return {
      context.match_elements<std::string>() ? context.get_as<std::string>(0) : to_string(reason),
      true};
}

caf::actor Monitors::stand_in(const Instance& instance) {
  if (instance.worker() == runtime_->mail.self()) {
    if (const auto mailbox = runtime_->mailboxes->find(instance.mailbox)) {
      if (auto [id, actor] = mailbox->running(); id == instance.id && actor) return actor;
    }
  }
  std::unique_lock lock(mutex_);
  caf::actor& known = proxies_[instance.id];
  if (known) return known;
  const caf::actor actor = known = runtime_->platform->system().spawn<Proxy>();
  lock.unlock();

  request(*runtime_, instance.worker(), {"troupe.actor.watch", {instance}},
          {.is_internal = true, .is_standing = true})
      .on_ready([this, actor, instance](const AnyFuture& done) {
        const Ending ending = done.error() ? Ending{runtime_->mail.loss_of(instance.worker()), true}
                                           : Future<Ending>(done).wait();
        caf::anon_send(actor, caf::exit_msg{nullptr, exit_reason_of(ending)});
        const std::scoped_lock again(mutex_);
        proxies_.erase(instance.id);
      });
  return actor;
}

void Monitors::bind(Mailbox& child, Id instance, const Instance& parent) {
  const caf::actor actor = stand_in(parent);
  child.set_parent(actor.address());
  actor->attach(std::make_unique<ParentMonitor>(child.weak_from_this(), instance));
}

void Monitors::unbind(const caf::actor_addr& parent, Id instance) {
  if (const auto actor = caf::actor_cast<caf::actor>(parent))
    actor->detach(ParentMonitor::Key{instance});
}

}  // namespace troupe::rpc
