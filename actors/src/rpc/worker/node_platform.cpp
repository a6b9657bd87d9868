#include "rpc/worker/node_platform.hpp"

#include <cstdio>

#include "cluster/launcher.hpp"
#include "limits/spawn_scope.hpp"
#include "node/actor_system.hpp"
#include "rpc/group/group.hpp"
#include "rpc/worker/worker.hpp"
#include "troupe/actors/links.hpp"

namespace troupe::rpc {
namespace {

class Agent final : public actors::NetworkActor {
 public:
  Agent(caf::actor_config& config, std::shared_ptr<Runtime> runtime)
      : NetworkActor(config), runtime_(std::move(runtime)) {}

  const char* name() const override { return "troupe.agent"; }
  caf::behavior make_behavior() override { return agent_behavior(runtime_); }
  void on_exit() override { std::exchange(runtime_, nullptr)->group->stop(); }

 private:
  std::shared_ptr<Runtime> runtime_;
};

}  // namespace

NodePlatform::NodePlatform(Node& node)
    : node_(&node), id_(node.id()), system_(&node.exchange().system()) {}

void NodePlatform::start_agent(const std::shared_ptr<Runtime>& runtime) {
  actors::network_loop(*system_).poll_when_busy();
  const actors::SpawnScope scope;
  node_->exchange().enroll(agent_name, system_->spawn<Agent>(runtime));
}

void NodePlatform::close() {
  closing_.request_stop();
  const std::scoped_lock lock(mutex_);
  is_closed_ = true;
}

void NodePlatform::deliver(std::string_view type, caf::message message) {
  with_exchange(
      [&](const Exchange& exchange) { exchange.deliver(agent_name, type, std::move(message)); });
}

void NodePlatform::post(NodeId to, std::string_view type, Parcel parcel, Id ticket) {
  with_exchange([&](const Exchange& exchange) {
    exchange.post({to, agent_name}, type, std::move(parcel), ticket);
  });
}

// This runs on one of the node's streams, which the node outlives.
void NodePlatform::connect(NodeId node, const HostPort& address) {
  if (!node_->links().contains(node) && node_->connect(address, closing_.get_token()) != node)
    throw NodeError("another process listens at {}", address);
}

void NodePlatform::disconnect(NodeId node, const std::string& cause) {
  with_exchange([&](const Exchange& exchange) { exchange.disconnect(node, cause); });
}

void NodePlatform::watch(NodeId node) {
  with_exchange([&](const Exchange& exchange) { exchange.watch(node, exchange.find(agent_name)); });
}

void NodePlatform::wake_in(Duration delay) {
  with_exchange([&](const Exchange& exchange) {
    const auto wake = [agent = exchange.find(agent_name).address()] {
      caf::anon_send(caf::actor_cast<caf::actor>(agent), Alarm{});
    };
    actors::network_loop(*system_).post(wake, delay);
  });
}

// The executor is stopped before the platform is closed.
Platform::Thread NodePlatform::new_thread() {
  return std::make_shared<Thread::element_type>(
      [stream = node_->new_stream()](std::function<void()> task) {
        stream->enqueue(std::move(task));
      });
}

void NodePlatform::set_launch(std::vector<std::string> arguments,
                              std::vector<std::string> variables) {
  const std::scoped_lock lock(children_mutex_);
  arguments_ = std::move(arguments);
  variables_ = std::move(variables);
}

void NodePlatform::start_worker(int rank) {
  const std::scoped_lock lock(children_mutex_);
  std::erase_if(dying_, [](const auto& child) { return !child->fate({}).empty(); });
  if (auto old = children_.extract(rank)) dying_.emplace_back(std::move(old.mapped()))->kill();
  std::vector<std::string> variables = variables_;
  variables.push_back(fmt::format("{}={}", rank_variable, rank));
  try {
    children_.emplace(rank, std::make_unique<ChildProcess>(arguments_, std::move(variables)));
  } catch (...) {
    failed_starts_[rank] = current_error();
  }
}

std::string NodePlatform::fate_of(int rank) {
  const std::scoped_lock lock(children_mutex_);
  const auto child = children_.find(rank);
  return child == children_.end() ? failed_starts_[rank] : child->second->fate({});
}

std::map<int, std::unique_ptr<ChildProcess>> NodePlatform::take_children() {
  const std::scoped_lock lock(children_mutex_);
  dying_.clear();
  return std::exchange(children_, {});
}

void NodePlatform::log(const std::string& line) {
  std::fputs(fmt::format("troupe: {}\n", line).c_str(), stderr);
}

}  // namespace troupe::rpc
