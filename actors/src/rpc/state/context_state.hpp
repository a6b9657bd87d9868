#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <variant>
#include <vector>

#include "rpc/protocol/messages.hpp"
#include "troupe/actors/boundary.hpp"

namespace troupe::rpc {

/// A `Send` or a `Recv`: a place where this worker's graph meets another worker's.
struct Crossing {
  WorkerId peer = 0;
  Id send = 0;  ///< The id that the `Send` and its `Recv` share.
  std::variant<std::shared_ptr<Send>, std::shared_ptr<Recv>> end;

  uint64_t sequence() const;
};

/// One backward pass, as the other workers see it.
struct PassState {
  Id id = 0;
  std::map<Id, AnyPromise> gradients;  ///< For each `Recv`, until its sender has asked for them.
  AnyPromise done;
  AnyPromise abort;  ///< Is set to the first `Failure` that this worker hears of.
};

/// One worker's part of a context. Any thread may call it.
class ContextState : public std::enable_shared_from_this<ContextState> {
 public:
  explicit ContextState(Id id) : id_(id) {}

  Id id() const { return id_; }
  bool has_ended() const;
  /// Frees the graph and the gradients.
  void end();

  void add(Crossing crossing);
  /// From the newest to the oldest.
  std::vector<Crossing> crossings() const;

  void accumulate(const Tensor& leaf, const autograd::Gradient& gradient);
  Tensor gradient(const Tensor& leaf) const;

  /// A check for a `Recv` to run in backward. It throws in any pass but this context's own, since
  /// no other pass would send the gradients on.
  std::function<void()> guard() const;
  /// Marks the calling thread as running `context`'s backward pass, or with 0 as running none.
  static void set_sweeping(Id context);

  /// Guards `pass`, which is the latest backward pass.
  std::mutex pass_mutex;
  std::optional<PassState> pass;
  /// Whether a gradient has ended at a copy that was fetched outside any context.
  std::atomic<bool> has_reached_copy = false;
  /// Whether a pass has failed, and so has left only part of its gradients.
  std::atomic<bool> has_failed = false;

 private:
  struct Sum {
    Tensor leaf, gradient;
  };

  Id id_;
  mutable std::mutex mutex_;
  bool has_ended_ = false;
  std::map<uint64_t, Crossing, std::greater<>> crossings_;  // By sequence number.
  std::map<const autograd::History*, Sum> sums_;
};

}  // namespace troupe::rpc
