#include <algorithm>
#include <map>
#include <mutex>
#include <optional>

#include "capture.hpp"
#include "operand_types.hpp"
#include "signature.hpp"
#include "subgraph.hpp"
#include "troupe/tensor/copy_wait.hpp"
#include "troupe/tensor/graph.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe {
namespace {

using autograd::Gradients;
using autograd::Needs;

/// New memory with the same values and no history. What is undefined stays so.
Tensors snapshots(Tensors tensors) {
  for (Tensor& x : tensors) x = x.defined() ? x.detach().clone() : x;
  return tensors;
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
      : device_(device), inputs_(snapshots(arguments)) {
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (arguments[i].defined()) inputs_[i].requires_grad_(arguments[i].requires_grad());
    }
    forward_.emplace(device, [&] {
      operations_ = {};
      outputs_ = function(inputs_);
      roots_ = operations_.add_results(outputs_);
      memory_ = Capture::current()->memory();
    });
    for (const Tensor& input : inputs_) {
      changed_.push_back(input.defined() && input.storage()->version() > 0);
    }
  }

  Tensors forward(const Tensors& arguments) {
    expect_unshared(arguments);
    take_turn();
    refill(inputs_, arguments);
    forward_->replay();
    note_versions();
    // What the function does to its arguments, it has done to their copies.
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (changed_[i]) refill({arguments[i]}, {inputs_[i]});
      if (!inputs_[i].defined() || !inputs_[i].grad().defined()) continue;
      autograd::backward({autograd::gradient_edge(arguments[i])}, {inputs_[i].grad().clone()});
      inputs_[i].set_grad({});
    }
    return end_turn(outputs_);
  }

  bool is_differentiable(size_t output) const { return roots_[output].node != nullptr; }

  /// What `backward` gives gradients for: arguments, and what the function closes over.
  Tensors sources(const Tensors& arguments) const {
    Tensors sources = operations_.stand_ins(device_);
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const auto exit = std::ranges::find(operations_.exits(), autograd::gradient_edge(inputs_[i]));
      if (exit != operations_.exits().end()) {
        sources[exit - operations_.exits().begin()] = arguments[i];
      }
    }
    return sources;
  }

  Tensors backward(const Tensors& grads) {
    if (is_capturing()) {
      throw Error("backward: a graph cannot pass through a compiled call that was made outside it");
    }
    take_turn();
    Reverse& reverse = reverses_[signature(grads)];
    if (!reverse.graph) {
      reverse.grads = snapshots(grads);
      reverse.graph.emplace(device_, [&] {
        reverse.results = operations_.backward(roots_, reverse.grads);
        reverse.saved = Capture::current()->memory().saved;
      });
    }
    expect_unchanged(reverse.saved);
    refill(reverse.grads, grads);
    reverse.graph->replay();
    return end_turn(reverse.results);
  }

 private:
  struct Reverse {
    Tensors grads, results;
    StorageSet saved;
    std::optional<Graph> graph;
  };

  /// The function works on copies, so a change through one name would not show through another.
  void expect_unshared(const Tensors& arguments) const {
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (!arguments[i].defined()) continue;
      const std::shared_ptr<Storage>& storage = arguments[i].storage();
      const auto shares = [&](const Tensor& x) { return x.defined() && x.storage() == storage; };
      const bool clashes = changed_[i] ? std::ranges::count_if(arguments, shares) > 1 ||
                                             memory_.used.contains(storage)
                                       : memory_.written.contains(storage);
      if (clashes) {
        throw InputError(
            "compile: argument {} shares memory with another or with a tensor that the "
            "function closes over, and one of them is changed in place; clone() it first",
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

  /// Its memory is the same on every stream.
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
  std::vector<bool> changed_;
  Footprint memory_;                                                        // Of the forward pass.
  std::map<std::weak_ptr<Storage>, uint64_t, std::owner_less<>> versions_;  // Of what it saved.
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
    const std::shared_ptr<CapturedCall> call = idle_call(arguments);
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
  struct Entry {
    std::string key;
    std::shared_ptr<CapturedCall> call;
  };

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

  /// A call whose backward pass may still come holds what it saved, so it is not replayed again.
  std::shared_ptr<CapturedCall> idle_call(const Tensors& arguments) {
    constexpr size_t most_kept = 64;
    std::string key =
        fmt::format("{} {} {} ", signature(arguments), current_precision(), grad_enabled());
    for (const Tensor& x : arguments) key += x.defined() && x.requires_grad() ? '1' : '0';

    const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
      return entry.key == key && entry.call.use_count() == 1;
    });
    if (found != entries_.end()) {
      std::rotate(found, found + 1, entries_.end());
    } else {
      if (entries_.size() == most_kept) entries_.erase(entries_.begin());
      entries_.push_back(
          {key, std::make_shared<CapturedCall>(function_, arguments, device_of(arguments))});
    }
    return entries_.back().call;
  }

  TensorFunction function_;
  std::mutex mutex_;
  std::vector<Entry> entries_;  // The most recently used is last.
};

}  // namespace

TensorFunction compile(TensorFunction function) {
  if (!function) throw InputError("compile: the function is empty");
  return std::bind_front(&CompiledFunction::call,
                         std::make_shared<CompiledFunction>(std::move(function)));
}

}  // namespace troupe
