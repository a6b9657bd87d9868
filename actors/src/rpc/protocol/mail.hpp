#pragma once

#include <atomic>
#include <shared_mutex>
#include <vector>

#include "rpc/protocol/messages.hpp"
#include "troupe/actors/rpc/call.hpp"

namespace troupe::rpc {

inline constexpr auto agent_name = "rpc.agent";

/// The list of workers, and the means to send to their agents. Any thread may call it, even after
/// RPC has ended; messages are then dropped.
class Mail {
 public:
  void open(Exchange& exchange, std::vector<Member> members, int rank);
  void close();

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(members_.size()); }
  const Worker& worker(int rank) const { return members_.at(rank).worker; }
  const std::vector<Member>& members() const { return members_; }
  /// Throws an `InputError` if there is no such worker.
  int rank_of(const Callee& callee) const;
  /// Empty for a node that is no worker.
  std::optional<int> rank_at(NodeId node) const;

  Id new_id() { return ++last_id_; }

  template <Message T>
  void send(int rank, T message, Id ticket = 0) const {
    with_exchange([&](Exchange& exchange) {
      exchange.send({members_.at(rank).node, agent_name}, std::move(message), ticket);
    });
  }

  /// Calls `use(exchange)`, unless RPC has ended.
  void with_exchange(const auto& use) const {
    const std::shared_lock lock(mutex_);
    if (exchange_ != nullptr) use(*exchange_);
  }

 private:
  mutable std::shared_mutex mutex_;
  Exchange* exchange_ = nullptr;
  std::vector<Member> members_;
  int rank_ = 0;
  std::atomic<Id> last_id_ = 0;
};

}  // namespace troupe::rpc
