#include "troupe/tensor/graph.hpp"

#include <algorithm>

#include "capture.hpp"
#include "history.hpp"
#include "random_state.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe {
namespace {

/// Puts the leaves' gradients back as they were, since no kernel has run.
class Undoing {
 public:
  explicit Undoing(const std::vector<Capture::Leaf>& leaves) : leaves_(&leaves) {}
  Undoing(const Undoing&) = delete;
  Undoing& operator=(const Undoing&) = delete;
  ~Undoing() {
    for (const auto& [leaf, earlier] : *leaves_) leaf.history().grad = earlier;
  }

 private:
  const std::vector<Capture::Leaf>* leaves_;
};

/// Where every graph adds up `leaf`'s gradient.
std::shared_ptr<const Tensor> lasting_sum(const Tensor& leaf) {
  std::shared_ptr<const Tensor> sum = leaf.history().lasting_sum.lock();
  if (!sum) leaf.history().lasting_sum = sum = std::make_shared<Tensor>(autograd::empty_sum(leaf));
  return sum;
}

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
    expect_forgotten(unfilled, used);
    outer_ = nullptr;
  }

  void replay() const {
    refuse_capture(key_.device(), "replay a graph", "call its work instead");
    const NoGrad no_grad;
    if (draws_ > 0) key_.copy_(take_draws(draws_, key_.device()));
    for (const auto& [leaf, sum, after] : sums_) {
      const Tensor before = leaf.grad();
      if (!before.is(*sum)) sum->copy_(before.defined() ? Operand(before) : 0);
      leaf.set_grad(after);
    }
    for (const auto& written : written_) {
      if (const auto storage = written.lock()) storage->mark_changed();
    }
    recording_->replay();
  }

 private:
  /// Kernels cannot know whether a leaf will have a gradient yet. So they always add to `sum`, and
  /// a replay first puts there what the leaf has.
  struct Sum {
    Tensor leaf;
    std::shared_ptr<const Tensor> sum;
    Tensor after;  // Its `grad()` when the work is done.
  };

  void run(const std::function<void()>& work, Capture::Effects& effects) {
    const Capture capture(outer_, effects);
    const UseRandomKey random(RandomState{.tensor = key_});
    work();
    draws_ = random_state().calls;
  }

  /// Returns the memory that the work made on the device and still holds.
  StorageSet rehearse(const std::function<void()>& work) {
    Capture::Effects effects;
    const Undoing undo(effects.leaves);
    {
      const UseStream own(stream_);
      backend(key_.device()).rehearse([&] { run(work, effects); });
    }
    for (const auto& [leaf, earlier] : effects.leaves) {
      sums_.push_back({leaf, lasting_sum(leaf)});
    }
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
    for (const Sum& sum : sums_) {
      bound.push_back({sum.leaf, std::exchange(sum.leaf.history().grad, *sum.sum)});
    }
    Capture::Effects effects;
    const UseStream own(stream_);
    recording_ = backend(key_.device()).capture([&] { run(work, effects); });

    // A leaf that only the rehearsal met was one of the work's own making.
    std::erase_if(sums_, [&](const Sum& sum) {
      return std::ranges::none_of(effects.leaves,
                                  [&](const auto& met) { return met.tensor.is(sum.leaf); });
    });
    for (Sum& sum : sums_) sum.after = sum.leaf.grad();
    for (const auto& written : effects.memory.written) {
      if (!written.expired()) written_.push_back(written);
    }
    return std::move(effects.memory.used);
  }

  StreamPtr outer_;  // Only while capturing, so that a graph keeps no stream actor alive.
  StreamPtr stream_;
  Tensor key_;
  uint64_t draws_ = 0;
  std::vector<Sum> sums_;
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

}  // namespace troupe
