#include "pipe/driver_actor.hpp"

#include <thread>

#include "profile/profiler.hpp"
#include "protocol/exit_reason.hpp"
#include "troupe/actors/threads.hpp"

namespace troupe::pipeline {
namespace {

struct Alarm : LocalMessage {
  uint64_t number = 0;
};

class DriverActor final : public caf::event_based_actor {
 public:
  DriverActor(caf::actor_config& config, Cluster* cluster, const PipeSpec* spec,
              CheckpointStore* store, DriverSettings settings, caf::actor caller)
      : event_based_actor(config), cluster_(cluster), store_(store), caller_(std::move(caller)) {
    set_exception_handler(
        [](std::exception_ptr& error) { return exit_reason_for(error_text(error)); });
    settings.self =
        exchange().enroll(fmt::format("pipe/{:016x}/{}", exchange().id(), id()), self());
    for (const Cluster::Worker& worker : settings.in_service) exchange().watch(worker.node, self());
    driver_.emplace(*spec, std::move(settings), clock_time());
    subscription_ = cluster->subscribe(
        [self = self()](const std::vector<Cluster::Worker>& listed, const std::string& problem) {
          caf::anon_send(self, ToDriver{{}, NodesListed{listed, problem}});
        });
  }

  const char* name() const override { return "troupe.driver"; }

  void on_exit() override {
    subscription_.reset();
    dials_.clear();
    if (disk_) std::exchange(disk_, nullptr)->synchronize();
    driver_.reset();
    caller_ = nullptr;
  }

  caf::behavior make_behavior() override { return handlers(DriverEvents()); }

 private:
  Exchange& exchange() const { return cluster_->node().exchange(); }
  caf::actor self() { return caf::actor_cast<caf::actor>(this); }

  template <class... Reports>
  caf::behavior handlers(EventsWith<Reports...> /*all*/) {
    return {[this](ToDriver& input) { feed(std::move(input.event)); },
            [this](const Alarm& alarm) { ring(alarm); },
            [this](Reports& report) { feed(std::move(report)); }...};
  }

  void feed(DriverEvent event) {
    if (auto* lost = std::get_if<NodeLost>(&event)) {
      if (std::string fate = cluster_->fate(lost->node); !fate.empty()) lost->cause = fate;
    } else if (auto* connected = std::get_if<Connected>(&event);
               connected != nullptr && connected->worker) {
      exchange().watch(connected->worker->node, self());
    }
    for (DriverCommand& command : driver_->handle(clock_time(), std::move(event))) {
      std::visit([this](auto& kind) { perform(std::move(kind)); }, command);
    }
  }

  void perform(SendMessage command) const {
    std::visit([&](auto& message) { exchange().send(command.to, std::move(message)); },
               command.message);
  }

  void perform(Notice notice) { send(caller_, ToCaller{{}, std::move(notice)}); }

  void perform(Wake wake) {
    wakes_.insert(wake.time);
    if (wake.time == *wakes_.begin()) set_alarm();
  }

  // A delayed message keeps the actor and its thread in being, so no alarm is set far ahead.
  void set_alarm() {
    const std::chrono::duration<double> delay(std::clamp(*wakes_.begin() - clock_time(), 0.0, 1.0));
    delayed_send(this, std::chrono::ceil<std::chrono::milliseconds>(delay), Alarm{{}, ++alarms_});
  }

  void ring(const Alarm& alarm) {
    if (alarm.number != alarms_) return;
    wakes_.erase(wakes_.begin(), wakes_.upper_bound(clock_time()));
    if (!wakes_.empty()) set_alarm();
    feed(Tick{});
  }

  void perform(const Connect& command) {
    const Cluster::Worker& lost = command.lost;
    dials_[lost.place] =
        std::jthread([cluster = cluster_, self = self(), lost](const std::stop_token& stop) {
          Connected answer{lost.place};
          try {
            answer.worker = cluster->reconnect(lost, stop);
          } catch (...) {
            answer.failure = current_error();
          }
          caf::anon_send(self, ToDriver{{}, std::move(answer)});
        });
  }

  void perform(DiskCommand command) {
    if (!disk_) disk_ = cluster_->node().new_stream(1);
    disk_->enqueue([store = store_, self = self(), command = std::move(command)] {
      std::visit([&](auto answer) { caf::anon_send(self, ToDriver{{}, std::move(answer)}); },
                 store->perform(command));
    });
  }

  Cluster* cluster_;
  CheckpointStore* store_;
  caf::actor caller_;
  std::optional<Driver> driver_;
  std::set<double> wakes_;
  uint64_t alarms_ = 0;  // Only the last counts.
  std::shared_ptr<void> subscription_;
  StreamPtr disk_;
  std::map<int, std::jthread> dials_;  // By place.
};

}  // namespace

// It has a thread of its own, since planning may take seconds.
caf::actor spawn_driver(Cluster& cluster, const PipeSpec& spec, CheckpointStore& store,
                        DriverSettings settings, const caf::actor& caller) {
  caf::actor driver;
  troupe::detail::spawn_with_thread([&] {
    driver = cluster.node().exchange().system().spawn<DriverActor, caf::detached>(
        &cluster, &spec, &store, std::move(settings), caller);
  });
  return driver;
}

}  // namespace troupe::pipeline
