#include <algorithm>
#include <map>
#include <mutex>
#include <optional>

#include "core/capture.hpp"
#include "core/history.hpp"
#include "graph/side_effects.hpp"
#include "graph/signature.hpp"
#include "graph/subgraph.hpp"
#include "ops/operand_types.hpp"
#include "troupe/tensor/conditional_gradient.hpp"
#include "troupe/tensor/copy_wait.hpp"
#include "troupe/tensor/graph.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe {
namespace {

using autograd::Gradients;
using autograd::Needs;

/// Copies in new memory, without history. Undefined tensors stay undefined.
Tensors snapshots(Tensors tensors) {
  for (Tensor& x : tensors) x = x.defined() ? x.detach().clone() : x;
  return tensors;
}

bool is_alike(const Tensor& a, const Tensor& b) {
  if (!a.defined() || !b.defined()) return a.defined() == b.defined();
  return a.dtype() == b.dtype() && a.shape() == b.shape() && a.device() == b.device();
}

void refill(const Tensors& places, const Tensors& values) {
  for (size_t i = 0; i < places.size(); ++i) {
    if (places[i].defined()) places[i].detach().copy_(values[i].detach());
  }
}

/// The graphs of one call's forward and backward pass, with the tensors that they work on.
class CapturedCall {
 public:
  CapturedCall(const TensorFunction& function, const Tensors& arguments, Device device)
      : device_(device), inputs_(snapshots(arguments)), uses_(arguments.size()) {
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (!arguments[i].defined()) continue;
      inputs_[i].requires_grad_(uses_[i].requires_grad = arguments[i].requires_grad());
      inputs_[i].history().grad = autograd::peek_grad(arguments[i]);
    }
    SideEffects side_effects;
    forward_.emplace(device, [&] {
      outputs_.clear();
      roots_.clear();
      operations_ = {};
      side_effects.begin_run();
      outputs_ = function(inputs_);
      side_effects.end_run();
      roots_ = operations_.add_results(outputs_);
      memory_ = Capture::current()->memory();
      note_uses();
    });
    for (const Tensor& input : inputs_) {
      if (input.defined()) input.set_grad({});
    }
    is_replayable_ = !side_effects.rule_out_replays();
  }

  bool is_replayable() const { return is_replayable_; }

  /// Whether a replay would do what the function does.
  bool fits(const Tensors& arguments) const {
    if (precision_ != current_precision() || records_ != grad_enabled() ||
        arguments.size() != inputs_.size()) {
      return false;
    }
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const Tensor& x = arguments[i];
      if (!is_alike(x, inputs_[i]) ||
          (x.defined() && x.requires_grad() != uses_[i].requires_grad)) {
        return false;
      }
    }
    lend_gradients(arguments);
    const bool is_current = forward_->is_current();
    lend_gradients(Tensors(inputs_.size()));
    return is_current;
  }

  bool is_obsolete() const { return forward_->is_obsolete(); }

  Tensors forward(const Tensors& arguments) {
    expect_unshared(arguments);
    take_turn();
    refill(inputs_, arguments);
    lend_gradients(arguments);
    forward_->replay();
    note_versions();
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (inputs_[i].defined()) pass_changes_on(uses_[i], inputs_[i], arguments[i]);
    }
    return end_turn(outputs_);
  }

  bool is_differentiable(size_t output) const { return roots_[output].node != nullptr; }

  /// What `backward` gives gradients for: arguments, and what the function closes over.
  Tensors sources(const Tensors& arguments) const {
    Tensors sources = operations_.stand_ins(device_);
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (uses_[i].exit < sources.size()) sources[uses_[i].exit] = arguments[i];
    }
    return sources;
  }

  Tensors backward(const Tensors& grads) {
    if (is_capturing()) {
      throw Error("backward: a graph cannot pass through a compiled call that was made outside it");
    }
    take_turn();
    Reverse& reverse = reverses_[signature(grads)];
    if (!reverse.graph || !reverse.graph->is_current()) {
      reverse.grads = snapshots(grads);
      reverse.graph.emplace(device_, [&] {
        reverse.results = operations_.backward(roots_, reverse.grads);
        reverse.saved = Capture::current()->memory().saved;
      });
    }
    expect_unchanged(reverse.saved);
    refill(reverse.grads, grads);
    reverse.graph->replay();
    Tensors results(reverse.results.size());
    std::ranges::transform(reverse.results, results.begin(), autograd::if_it_exists);
    return end_turn(results);
  }

 private:
  struct Reverse {
    Tensors grads, results;
    StorageSet saved;
    std::optional<Graph> graph;
  };

  /// What the function does with one argument.
  struct Use {
    bool requires_grad = false;  // Before the call.
    bool is_changed = false;     // In place.
    bool accesses_grad = false;
    size_t exit = SIZE_MAX;  // Where its gradient leaves the function's operations, if it does.
  };

  void note_uses() {
    leaves_.clear();
    for (const Capture::Leaf& leaf : Capture::current()->leaves()) {
      if (Guards::current() == nullptr && leaf.is_met && (leaf.is_sure || leaf.may_be_missed))
        leaves_.push_back(leaf.tensor);
    }
    const std::vector<autograd::Edge>& exits = operations_.exits();
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (!inputs_[i].defined()) continue;
      uses_[i].is_changed = memory_.written.contains(inputs_[i].storage());
      uses_[i].accesses_grad = Capture::current()->has_accessed_grad(inputs_[i]);
      uses_[i].exit = std::ranges::find(exits, autograd::gradient_edge(inputs_[i])) - exits.begin();
    }
  }

  /// The function runs on copies of its arguments. Where it uses an argument's `grad()`, the copy
  /// must have the same gradient.
  void lend_gradients(const Tensors& arguments) const {
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (!uses_[i].accesses_grad) continue;
      inputs_[i].set_grad(arguments[i].defined() ? arguments[i].leader().grad() : Tensor());
    }
  }

  /// The replay changed only the copy, so this repeats the changes on the real argument.
  static void pass_changes_on(const Use& use, const Tensor& copy, const Tensor& argument) {
    if (use.is_changed) refill({argument}, {copy});
    if (copy.requires_grad() != use.requires_grad) {
      argument.requires_grad_(copy.requires_grad());
      copy.requires_grad_(use.requires_grad);
    }
    if (use.accesses_grad && !argument.history().origin.node) {
      argument.leader().set_grad(copy.grad());
    } else if (const Tensor gradient = copy.grad(); gradient.defined()) {
      autograd::backward({autograd::gradient_edge(argument)}, {gradient});
    }
    copy.set_grad({});
  }

  /// Refuses arguments that alias changed memory. The function works on copies, so a change through
  /// one alias would not show through the other.
  void expect_unshared(const Tensors& arguments) const {
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (!arguments[i].defined()) continue;
      const std::shared_ptr<Storage>& storage = arguments[i].storage();
      const auto shares = [&](const Tensor& x) { return x.defined() && x.storage() == storage; };
      const bool clashes =
          uses_[i].is_changed || uses_[i].accesses_grad
              ? std::ranges::count_if(arguments, shares) > 1 || memory_.used.contains(storage)
              : memory_.written.contains(storage);
      if (clashes || std::ranges::any_of(leaves_, shares, autograd::peek_grad)) {
        throw InputError(
            "compile: argument {} shares memory with another or with a tensor that the "
            "function closes over, and one of them is changed in place or has its grad() used; "
            "clone() it first",
            i);
      }
    }
  }

  void note_versions() {
    for (const auto& saved : memory_.saved) {
      if (const auto storage = saved.lock()) versions_[saved] = storage->version();
    }
  }

  void expect_unchanged(const StorageSet& needed) const {
    for (const auto& [saved, version] : versions_) {
      const auto storage = saved.lock();
      if (storage && storage->version() != version && needed.contains(saved)) {
        throw Error(
            "backward: a tensor that a compiled function closes over was changed in place "
            "after it was saved; change it after the backward pass");
      }
    }
  }

  /// The graphs use the same memory on every stream, so a replay first waits for the previous
  /// replay if that ran on another stream.
  void take_turn() {
    if (done_ && last_stream_.lock() != current_stream(device_)) {
      current_stream(device_)->wait(*std::exchange(done_, {}));
    }
  }

  Tensors end_turn(const Tensors& results) {
    Tensors copies = snapshots(results);
    last_stream_ = current_stream(device_);
    done_ = current_stream(device_)->record();
    return copies;
  }

  Device device_;
  std::weak_ptr<Stream> last_stream_;
  std::optional<Event> done_;
  Tensors inputs_, outputs_;
  std::vector<Use> uses_;
  Precision precision_ = current_precision();
  bool records_ = grad_enabled();
  bool is_replayable_ = false;
  Tensors leaves_;    // The leaves whose `grad()` the function changes.
  Footprint memory_;  // Of the forward pass.
  // The versions of the storages that the forward pass saved.
  std::map<std::weak_ptr<Storage>, uint64_t, std::owner_less<>> versions_;
  autograd::Subgraph operations_;
  std::vector<autograd::Edge> roots_;
  std::optional<Graph> forward_;
  std::map<std::string, Reverse> reverses_;  // By which outputs have a gradient.
};

class CompiledFunction {
 public:
  explicit CompiledFunction(TensorFunction function) : function_(std::move(function)) {}

  Tensors call(const Tensors& arguments) {
    if (is_capturing()) return function_(arguments);
    const std::scoped_lock lock(mutex_);
    const std::shared_ptr<CapturedCall> call = is_direct_ ? nullptr : idle_call(arguments);
    if (!call || !call->is_replayable()) {
      is_direct_ = true;
      calls_.clear();
      return function_(arguments);
    }
    Tensors results = call->forward(arguments);
    const Tensors recorded = autograd::record("compile", call->sources(arguments), results,
                                              [call](const Tensors& grads, Needs) {
                                                const Tensors sums = call->backward(grads);
                                                return Gradients(sums.begin(), sums.end());
                                              });
    for (size_t i = 0; i < results.size(); ++i) {
      if (call->is_differentiable(i)) results[i] = recorded[i];
    }
    return results;
  }

 private:
  static Device device_of(const Tensors& arguments) {
    const auto first = std::ranges::find_if(arguments, &Tensor::defined);
    if (first == arguments.end()) {
      throw InputError("compile: the function needs a tensor argument, to tell its device");
    }
    for (const Tensor& x : arguments) {
      if (x.defined()) expect_same_device("compile", *first, x);
    }
    return first->device();
  }

  /// Finds or captures a call that fits `arguments`. A call whose backward pass may still come
  /// holds saved tensors that a replay would overwrite, so it is passed over.
  std::shared_ptr<CapturedCall> idle_call(const Tensors& arguments) {
    constexpr size_t most_kept = 64;
    const auto found = std::ranges::find_if(
        calls_, [&](const auto& call) { return call.use_count() == 1 && call->fits(arguments); });
    if (found != calls_.end()) {
      std::rotate(calls_.begin(), found, found + 1);
    } else {
      std::erase_if(calls_, [](const auto& call) { return call->is_obsolete(); });
      if (calls_.size() == most_kept) calls_.pop_back();
      calls_.insert(calls_.begin(),
                    std::make_shared<CapturedCall>(function_, arguments, device_of(arguments)));
    }
    return calls_.front();
  }

  TensorFunction function_;
  std::recursive_mutex mutex_;  // A direct call may lead to another.
  bool is_direct_ = false;
  std::vector<std::shared_ptr<CapturedCall>> calls_;  // The most recently used is first.
};

}  // namespace

TensorFunction compile(TensorFunction function) {
  if (!function) throw InputError("compile: the function is empty");
  return std::bind_front(&CompiledFunction::call,
                         std::make_shared<CompiledFunction>(std::move(function)));
}

}  // namespace troupe
