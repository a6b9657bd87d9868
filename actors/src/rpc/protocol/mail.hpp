#pragma once

#include <atomic>
#include <shared_mutex>
#include <vector>

#include "rpc/protocol/platform.hpp"
#include "troupe/actors/rpc/call.hpp"

namespace troupe::rpc {

/// The list of workers, and the means to send to their agents. Any thread may call it, even after
/// RPC has ended; messages are then dropped.
class Mail {
 public:
  explicit Mail(Platform& platform) : platform_(&platform) {}

  /// Once, before any other worker is told of this one.
  void take_id(WorkerId self);
  /// Adds a member, or replaces the one with its rank.
  void update(const Member& member);
  /// From now on, all workers count as lost.
  void close();

  WorkerId self() const { return self_; }
  std::vector<Member> members() const;
  std::optional<Member> member(int rank) const;
  std::optional<Member> member_at(NodeId node) const;
  /// The latest worker with that one's rank.
  Worker worker(WorkerId id) const;
  /// Throws an `InputError` if there is no such worker.
  WorkerId resolve(const Callee& callee) const;

  Worker::State state_of(WorkerId id) const;
  bool is_live(WorkerId id) const { return state_of(id) <= Worker::State::leaving; }
  /// For a worker that is not live: "worker1 is lost: ...".
  std::string loss_of(WorkerId id) const;

  Id new_id() { return ++last_id_; }

  /// A message for a worker that is not live is dropped.
  template <Message T>
  void send(WorkerId to, T message, Id ticket = 0) const {
    if (const NodeId node = node_of(to)) send_to_node(node, std::move(message), ticket);
  }

  template <Message T>
  void send_to_node(NodeId node, T message, Id ticket = 0) const {
    if (node == platform_->node()) {
      platform_->deliver(T::message_name, caf::make_message(std::move(message)));
    } else {
      platform_->post(node, T::message_name, encode(message), ticket);
    }
  }

 private:
  const Member* find(WorkerId id) const;
  NodeId node_of(WorkerId id) const;

  Platform* platform_;
  mutable std::shared_mutex mutex_;
  std::vector<Member> members_;
  bool is_closed_ = false;
  std::atomic<WorkerId> self_ = 0;
  std::atomic<Id> last_id_ = 0;
};

}  // namespace troupe::rpc
