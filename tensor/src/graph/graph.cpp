#include "troupe/tensor/graph.hpp"

#include <algorithm>

#include "core/capture.hpp"
#include "core/guards.hpp"
#include "core/history.hpp"
#include "graph/graph_gradient.hpp"
#include "ops/random_state.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/snapshot_scope.hpp"

namespace troupe {
namespace {

/// On destruction, puts the leaves' gradients back as they were, since no kernel has run.
class Undoing {
 public:
  explicit Undoing(const std::vector<Capture::Leaf>& leaves) : leaves_(&leaves) {}
  Undoing(const Undoing&) = delete;
  Undoing& operator=(const Undoing&) = delete;
  ~Undoing() {
    for (const Capture::Leaf& leaf : *leaves_) leaf.tensor.history().grad = leaf.earlier_grad;
  }

 private:
  const std::vector<Capture::Leaf>* leaves_;
};

/// Throws if any of `warm_up`'s memory is still held, or was used by the capture.
void expect_forgotten(const StorageSet& warm_up, const StorageSet& used) {
  const auto survived = [&](const auto& made) { return !made.expired() || used.contains(made); };
  if (std::ranges::none_of(warm_up, survived)) return;
  throw Error(
      "Graph: the work kept a tensor from its warm-up, which runs no kernels, so that tensor has "
      "no values and must be dropped; fill caches beforehand, and change state in place, as in "
      "m += x");
}

}  // namespace

class Graph::Impl {
 public:
  Impl(Device device, const std::function<void()>& work)
      : outer_(current_stream(device)),
        stream_(new_stream(device)),
        key_(empty({2}, {DType::i64, device})) {
    const StorageSet unfilled = rehearse(work);
    const StorageSet used = capture(work);
    guards_.forget_temporaries();
    expect_forgotten(unfilled, used);
    if (guards_.has_moved()) {
      throw Error(
          "Graph: the work calls set_data, to or tie on an earlier tensor; use copy_, or call that "
          "beforehand");
    }
    outer_ = nullptr;
  }

  bool is_obsolete() const { return guards_.has_lapsed(); }
  bool is_current() const { return guards_.switches_match() && gradients_fit() && !is_obsolete(); }

  void replay() const {
    refuse_capture(key_.device(), "replay a graph", "call its work instead");
    if (guards_.has_moved() || !gradients_fit()) {
      throw Error("Graph: {} since the capture; capture it again",
                  gradients_fit() ? "set_data, to or tie has moved one of the work's tensors"
                                  : "a grad() that the work reads has come or gone");
    }
    const NoGrad no_grad;
    if (draws_ > 0) key_.copy_(take_draws(draws_, key_.device()));
    for (const GraphGradient& gradient : gradients_) gradient.before_replay();
    for (const auto& written : written_) {
      if (const auto storage = written.lock()) {
        Snapshots::before_write(*storage);
        storage->mark_changed();
      }
    }
    recording_->replay();
    for (const GraphGradient& gradient : gradients_) gradient.after_replay();
    guards_.redo_switches();
  }

 private:
  bool gradients_fit() const { return std::ranges::all_of(gradients_, &GraphGradient::fits); }

  void run(const std::function<void()>& work, Capture::Effects& effects, Guards* guards) {
    const Capture capture(outer_, effects);
    const UseRandomKey random(RandomState{.tensor = key_});
    const Guards::Scope watching(guards);
    work();
    draws_ = random_state().calls;
    guards_.undo_switches();
  }

  /// Returns the memory that the work made on the device and still holds.
  StorageSet rehearse(const std::function<void()>& work) {
    Capture::Effects effects;
    const Undoing undo(effects.leaves);
    {
      const UseStream own(stream_);
      backend(key_.device()).rehearse([&] { run(work, effects, &guards_); });
    }
    for (const Capture::Leaf& leaf : effects.leaves) gradients_.emplace_back(leaf);
    std::erase_if(effects.memory.made, [&](const auto& made) {
      const auto storage = made.lock();
      return !storage || storage->device() != key_.device();
    });
    return std::move(effects.memory.made);
  }

  /// Returns the memory that the work used.
  StorageSet capture(const std::function<void()>& work) {
    std::vector<Capture::Leaf> bound;
    const Undoing undo(bound);
    for (const GraphGradient& gradient : gradients_) bound.push_back(gradient.bind());
    Capture::Effects effects{bound};
    const UseStream own(stream_);
    recording_ = backend(key_.device()).capture([&] { run(work, effects, nullptr); });

    // A leaf that only the warm-up used was created by the work itself.
    std::erase_if(gradients_, [&](const auto& one) { return !effects.find(one.leaf())->is_met; });
    for (GraphGradient& one : gradients_) one.settle(*effects.find(one.leaf()), effects.memory);
    for (const auto& written : effects.memory.written) {
      if (!written.expired()) written_.push_back(written);
    }
    for (const auto& used : effects.memory.used) {
      const auto storage = used.lock();
      if (storage && storage->device() != key_.device()) guards_.note_constant(storage);
    }
    return std::move(effects.memory.used);
  }

  StreamPtr outer_;  // Only while capturing, so that a graph keeps no stream actor alive.
  StreamPtr stream_;
  Tensor key_;
  uint64_t draws_ = 0;
  Guards guards_;
  std::vector<GraphGradient> gradients_;
  std::vector<std::weak_ptr<Storage>> written_;
  std::unique_ptr<Recording> recording_;
};

Graph::Graph(Device device, const std::function<void()>& work) {
  if (is_capturing()) throw Error("Graph: this thread is capturing another graph");
  impl_ = std::make_unique<Impl>(device, work);
}

Graph::Graph(Graph&& other) noexcept = default;
Graph& Graph::operator=(Graph&& other) noexcept = default;
Graph::~Graph() = default;

void Graph::replay() const { impl_->replay(); }
bool Graph::is_current() const { return impl_->is_current(); }
bool Graph::is_obsolete() const { return impl_->is_obsolete(); }

}  // namespace troupe
