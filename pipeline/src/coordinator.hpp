#pragma once

#include <string>
#include <vector>

#include <caf/scoped_actor.hpp>

#include "messages.hpp"

namespace troupe::pipeline {

/// The driver's actor. It lives on the caller's thread, so that a step reads as straight-line code.
/// Every wait ends: with the answers, with a stage's failure, or with the loss of a node.
class Coordinator {
 public:
  explicit Coordinator(Cluster& cluster);
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;
  ~Coordinator();

  const Job& job() const { return job_; }
  int stages() const { return static_cast<int>(job_.workers.size()); }
  uint64_t epoch() const { return epoch_; }

  /// Also gives each stage its device.
  std::vector<Capacity> survey(const Devices& devices);
  /// Builds the stages, after a survey. `job`'s addresses, threads and devices are filled in here.
  void start(Job job);

  template <Message T>
  void tell(const Address& to, T message) {
    cluster_->node().exchange().send(to, std::move(message));
  }
  template <Message T>
  void tell_stages(const T& message) {
    for (int stage = 0; stage < stages(); ++stage) tell(job_.stage_address(stage), message);
  }

  /// Throws a `StageError` or a `NodeError` instead. After the former, call `recover`.
  template <Message Reply>
  std::vector<Reply> await(size_t count) {
    std::vector<Reply> replies;
    while (replies.size() < count) {
      check_usable();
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

  /// Waits until the stages have done all that they were told. The answers are by stage.
  std::vector<Done> sync();
  /// Ends the epoch, so that the stages can go on after a failure, unless that was fatal.
  void recover(bool drop_gradients);

 private:
  static uint64_t epoch_of(const auto& reply) {
    if constexpr (requires { reply.pass; }) {
      return reply.pass.epoch;
    } else {
      return reply.epoch;
    }
  }

  std::vector<Capacity> survey_cpus();
  std::vector<Capacity> survey_gpus(const Devices& devices);
  void check_usable() const;
  void raise(const Failure& failure);
  void lose(const NodeLost& lost);

  Cluster* cluster_;
  caf::scoped_actor self_;
  Job job_;
  uint64_t epoch_ = 0;
  std::exception_ptr fatal_;
};

}  // namespace troupe::pipeline
