#include "node/actor_system.hpp"

#include <caf/policy/work_sharing.hpp>
#include <caf/scheduler/coordinator.hpp>
#include <caf/scoped_execution_unit.hpp>

#include "limits/limits.hpp"
#include "troupe/tensor/error.hpp"

namespace troupe::actors {
namespace {

/// CAF's own policy wakes a worker while it holds the queue's lock. The worker then runs, stops at
/// that lock, and must be woken again.
struct WorkSharing : caf::policy::work_sharing {
  void central_enqueue(auto* coordinator, caf::resumable* job) {
    coordinator_data& shared = d(coordinator);
    {
      const std::scoped_lock lock(shared.lock);
      shared.queue.push_back(job);
    }
    shared.cv.notify_one();
  }
  void external_enqueue(auto* worker, caf::resumable* job) {
    central_enqueue(worker->parent(), job);
  }
  void internal_enqueue(auto* worker, caf::resumable* job) {
    central_enqueue(worker->parent(), job);
  }
};

/// Only streams compute, on threads of their own. CAF's default scheduler would poll, and so take a
/// fifth of a core from them and still answer late.
struct SharingScheduler final : caf::scheduler::coordinator<WorkSharing> {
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

void NetworkActor::enqueue_and_run(caf::mailbox_element_ptr message) {
  // CAF hands an actor to the sender's execution unit if a message wakes it.
  struct Wakes final : caf::execution_unit {
    using execution_unit::execution_unit;
    void exec_later(caf::resumable* /*actor*/) override { has_woken = true; }
    bool has_woken = false;
  } sender(&system());
  const auto handle = [&] {
    event_based_actor::enqueue(std::move(message), &sender);
    if (sender.has_woken) run(1);  // Any further message is the network thread's.
  };
  if (!loop_->run_here_if_idle(std::ref(handle))) enqueue(std::move(message), nullptr);
}

void NetworkActor::launch(caf::execution_unit* /*parent*/, bool lazy, bool hide) {
  event_based_actor::launch(this, lazy, hide);
}

void NetworkActor::exec_later(caf::resumable* /*self*/) {
  loop_->run_next([this] { run(); });
}

void NetworkActor::run(size_t most_messages) {
  caf::scoped_execution_unit others(&system());  // Hands the actors that this one wakes to CAF.
  if (resume(&others, most_messages) == resume_later) {
    loop_->post([this] { run(); });
  } else {
    intrusive_ptr_release(ctrl());  // CAF took this reference when it called `exec_later`.
  }
}

}  // namespace troupe::actors
