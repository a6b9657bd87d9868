#pragma once

#include <list>
#include <map>
#include <shared_mutex>

#include "cluster/child_process.hpp"
#include "rpc/calls/runtime.hpp"

namespace troupe::rpc {

inline constexpr auto agent_name = "rpc.agent";

/// A real worker's platform: its node, the steady clock, and child processes.
class NodePlatform final : public Platform {
 public:
  explicit NodePlatform(Node& node);

  /// Starts the agent on the node's network thread.
  void start_agent(const std::shared_ptr<Runtime>& runtime);
  /// What `start_worker` gives its processes, besides their rank.
  void set_launch(std::vector<std::string> arguments, std::vector<std::string> variables);
  /// The latest process of each rank, which the caller then owns.
  std::map<int, std::unique_ptr<ChildProcess>> take_children();

  void close() override;
  NodeId node() const override { return id_; }
  void deliver(std::string_view type, caf::message message) override;
  void post(NodeId to, std::string_view type, Parcel parcel, Id ticket) override;
  void connect(NodeId node, const HostPort& address) override;
  void disconnect(NodeId node, const std::string& cause) override;
  void watch(NodeId node) override;
  Time now() const override { return std::chrono::steady_clock::now(); }
  void wake_in(Duration delay) override;
  caf::actor_system& system() override { return *system_; }
  Thread new_thread() override;
  bool detaches_actors() const override { return true; }
  bool wait(const AnyFuture& /*future*/, std::optional<Duration> /*limit*/) override {
    return false;
  }
  void start_worker(int rank) override;
  std::string fate_of(int rank) override;
  void log(const std::string& line) override;

 private:
  /// Calls `use(exchange)`, unless the platform is closed.
  void with_exchange(const auto& use) const {
    const std::shared_lock lock(mutex_);
    if (!is_closed_) use(node_->exchange());
  }

  Node* node_;
  NodeId id_;
  caf::actor_system* system_;
  mutable std::shared_mutex mutex_;
  bool is_closed_ = false;
  std::stop_source closing_;

  std::mutex children_mutex_;
  std::vector<std::string> arguments_, variables_;
  std::map<int, std::unique_ptr<ChildProcess>> children_;
  std::map<int, std::string> failed_starts_;
  std::list<std::unique_ptr<ChildProcess>> dying_;  // Killed, and not yet waited for.
};

}  // namespace troupe::rpc
