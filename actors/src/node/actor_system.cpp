#include "node/actor_system.hpp"

#include <caf/policy/work_sharing.hpp>
#include <caf/scheduler/coordinator.hpp>
#include <caf/scoped_execution_unit.hpp>

#include "limits/limits.hpp"
#include "troupe/tensor/error.hpp"

namespace troupe::actors {
namespace {

/// Only streams compute, on threads of their own. CAF's default scheduler would poll, and so take a
/// fifth of a core from them and still answer late.
struct SharingScheduler final : caf::scheduler::coordinator<caf::policy::work_sharing> {
  using coordinator::coordinator;

  void start() override try { coordinator::start(); } catch (...) {
    exit_if_out_of_resources();  // Unwinding past the threads that did start would hang.
    throw;
  }
};

}  // namespace

SystemConfig::SystemConfig() {
  constexpr int workers = 2;
  require_threads(workers + 3);  // The others are the network thread, and CAF's clock and printer.
  network = std::make_unique<EventLoop>();
  module_factories.emplace_back([](auto& system) { return new SharingScheduler(system); });
  const std::vector<std::pair<std::string, caf::config_value>> settings{
      {"scheduler.max-threads", caf::config_value(workers)},
      {"logger.file-verbosity", caf::config_value(caf::atom("quiet"))},
      {"logger.console-verbosity", caf::config_value(caf::atom("quiet"))},
  };
  for (const auto& [name, value] : settings) {
    set(name, value);
    if (caf::get_if(&content, name) == nullptr) throw Error("CAF has no setting {}", name);
  }
}

EventLoop& network_loop(caf::actor_system& system) {
  return *dynamic_cast<const SystemConfig&>(system.config()).network;
}

NetworkActor::NetworkActor(caf::actor_config& config)
    : event_based_actor(config), loop_(&network_loop(system())) {
  set_exception_handler([](caf::scheduled_actor* self, std::exception_ptr& error) {
    exit_if_out_of_resources();  // Without this actor, nobody would hear of the failure.
    return default_exception_handler(self, error);
  });
}

void NetworkActor::enqueue(caf::mailbox_element_ptr message, caf::execution_unit* /*sender*/) {
  event_based_actor::enqueue(std::move(message), this);
}

void NetworkActor::launch(caf::execution_unit* /*parent*/, bool lazy, bool hide) {
  event_based_actor::launch(this, lazy, hide);
}

void NetworkActor::exec_later(caf::resumable* /*self*/) {
  loop_->run_next([this] { run(); });
}

void NetworkActor::run() {
  constexpr size_t messages_per_turn = 256;
  caf::scoped_execution_unit others(&system());  // Hands the actors that this one wakes to CAF.
  if (resume(&others, messages_per_turn) == resume_later) {
    loop_->post([this] { run(); });
  } else {
    intrusive_ptr_release(ctrl());  // CAF took this reference when it called `exec_later`.
  }
}

}  // namespace troupe::actors
