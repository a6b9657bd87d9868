#pragma once

#include <exception>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <caf/scoped_actor.hpp>

#include "protocol/messages.hpp"

namespace troupe::pipeline {

/// A node that a job needs has died, fallen silent or been cut off.
class NodeLoss : public NodeError {
 public:
  NodeLoss(NodeId node, const std::string& where, const std::string& cause)
      : NodeError("{}, is lost: {}", where, cause), node_(node), where_(where) {}

  NodeId node() const { return node_; }
  NodeLoss with_cause(const std::string& cause) const { return {node_, where_.what(), cause}; }

 private:
  NodeId node_;
  std::runtime_error where_;  // A string that an exception can copy without throwing.
};

class NodeBusy : public StageError {
 public:
  NodeBusy(NodeId node, const std::string& message) : StageError(message), node_(node) {}
  NodeId node() const { return node_; }

 private:
  NodeId node_;
};

/// An actor of the driver that lives on its caller's thread, so that a conversation with the stages
/// reads as straight-line code. Every wait ends: with the answers, with a stage's failure, or with
/// the loss of a node.
class Inbox {
 public:
  /// `workers` are by stage.
  Inbox(Exchange& exchange, std::vector<Cluster::Worker> workers);

  const Address& address() const { return address_; }
  uint64_t epoch() const { return epoch_; }
  /// Answers from earlier epochs are dropped from now on.
  uint64_t next_epoch() { return ++epoch_; }
  /// Whether every wait will fail from now on.
  bool is_broken() const { return fatal_ != nullptr; }

  template <Message T>
  void tell(const Address& to, T message) const {
    exchange_->send(to, std::move(message));
  }

  /// Throws a `StageError` or a `NodeLoss` instead.
  template <Message Reply>
  std::vector<Reply> await(size_t count) {
    std::vector<Reply> replies;
    while (replies.size() < count) {
      if (fatal_) std::rethrow_exception(fatal_);
      std::optional<Failure> failure;
      self_->receive(
          [&](Reply& reply) {
            if (epoch_of(reply) == epoch_) replies.push_back(std::move(reply));
          },
          [&](const Failure& report) { failure = report; },
          [&](const NodeLost& lost) { lose(lost); });
      if (failure) raise(*failure);
    }
    return replies;
  }

  /// Waits until each stage has said `Stopped` or is lost. Returns all the losses so far.
  std::vector<NodeLoss> await_stop();
  /// Makes the present wait fail, and every later one. Any thread may call it.
  void cancel() const;

 private:
  static uint64_t epoch_of(const auto& reply) {
    if constexpr (requires { reply.pass; }) {
      return reply.pass.epoch;
    } else {
      return reply.epoch;
    }
  }

  std::string where(size_t stage) const;
  void raise(const Failure& failure);
  void lose(const NodeLost& lost);

  Exchange* exchange_;
  std::vector<Cluster::Worker> workers_;
  caf::scoped_actor self_;
  Address address_;
  uint64_t epoch_ = 0;
  std::exception_ptr fatal_;
  std::vector<NodeLoss> losses_;
};

}  // namespace troupe::pipeline
