#pragma once

#include "network.hpp"
#include "node/endpoint.hpp"
#include "rpc/worker/worker.hpp"

namespace troupe::test {

/// What the workers of a simulation share.
struct Surroundings {
  Timeline& timeline;
  Network& network;
  caf::actor_system& system;
  Timeline::Delay longest_turn;
  std::function<void(int rank)> start_worker;
  std::function<std::string(int rank)> fate_of;
  std::function<void(NodeId, const std::string&)> log;
};

/// One simulated process.
class SimulatedPlatform final : public rpc::Platform,
                                public std::enable_shared_from_this<SimulatedPlatform> {
 public:
  SimulatedPlatform(Surroundings& surroundings, NodeId node)
      : outside_(&surroundings), node_(node) {}

  void start_agent(const std::shared_ptr<rpc::Runtime>& runtime) {
    agent_ = rpc::agent_behavior(runtime);
  }
  /// The simulation has ended, but futures or references may keep the worker.
  void detach() {
    last_time_ = now();
    outside_ = nullptr;
    agent_ = {};
  }

  void close() override { is_closed_ = true; }
  NodeId node() const override { return node_; }

  void deliver(std::string_view /*type*/, caf::message message) override {
    if (is_closed_) return;
    last_turn_ = std::max(last_turn_, next_turn());
    run_at(last_turn_, [this, message = std::move(message)]() mutable { agent_(message); });
  }

  // The receiver gets its own tensors, as over a real link.
  void post(NodeId to, std::string_view type, Parcel parcel, rpc::Id /*ticket*/) override {
    if (is_closed_) return;
    for (Tensor& x : parcel.tensors) x = x.detach().clone();
    outside_->network.send(node_, to, actors::decoders().find(std::string(type)).open(parcel));
  }

  void connect(NodeId node, const HostPort& /*address*/) override {
    outside_->network.connect(node_, node);
  }
  void disconnect(NodeId node, const std::string& cause) override {
    outside_->network.disconnect(node_, node, cause);
  }
  void watch(NodeId node) override { outside_->network.watch(node_, node); }

  rpc::Time now() const override {
    return outside_ != nullptr ? outside_->timeline.now() : last_time_;
  }
  void wake_in(rpc::Duration delay) override {
    run_at(now() + delay, [this] { deliver("", caf::make_message(rpc::Alarm{})); });
  }

  caf::actor_system& system() override { return outside_->system; }
  Thread new_thread() override {
    return std::make_shared<Thread::element_type>([this](std::function<void()> task) {
      run_at(next_turn(), [worker = worker, task = std::move(task)] {
        const rpc::UseRuntime use(worker.lock());
        task();
      });
    });
  }
  bool detaches_actors() const override { return false; }
  bool wait(const rpc::AnyFuture& future, std::optional<rpc::Duration> limit) override {
    if (outside_ != nullptr) outside_->timeline.wait(future, limit);
    return outside_ != nullptr;
  }

  void start_worker(int rank) override { outside_->start_worker(rank); }
  std::string fate_of(int rank) override { return outside_->fate_of(rank); }
  void log(const std::string& line) override { outside_->log(node_, line); }

  std::weak_ptr<rpc::Runtime> worker;

 private:
  rpc::Time next_turn() const {
    return now() + outside_->timeline.draw_delay(outside_->longest_turn);
  }

  void run_at(rpc::Time time, std::function<void()> event) {
    outside_->timeline.post(time, [self = shared_from_this(), event = std::move(event)] {
      if (!self->is_closed_) event();
    });
  }

  Surroundings* outside_;
  NodeId node_;
  caf::behavior agent_;
  rpc::Time last_turn_, last_time_;
  bool is_closed_ = false;
};

}  // namespace troupe::test
