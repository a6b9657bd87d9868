#include "troupe/tensor/control_flow.hpp"

#include "core/capture.hpp"
#include "graph/signature.hpp"
#include "graph/subgraph.hpp"
#include "ops/random_state.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/conditional_gradient.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe {
namespace {

using autograd::Edge;
using autograd::Gradients;
using autograd::Needs;

/// `condition` as one boolean in new memory.
Tensor as_flag(std::string_view name, const Tensor& condition) {
  if (condition.numel() != 1) {
    throw ShapeError("{}: the condition {} is not one element", name, condition.shape());
  }
  if (is_capturing() && Capture::on(condition.device()) == nullptr) {
    throw TypeError(
        "{}: the condition is on {}, but a graph on {} can decide only by a tensor there", name,
        condition.device(), Capture::current()->outer()->device());
  }
  return condition.detach().reshape({1}) != 0;
}

/// Clones the state, so that it has memory of its own in every iteration, as it must in a graph.
Tensors own_state(Tensors state) {
  for (Tensor& x : state) x = x.defined() ? x.clone() : x;
  return state;
}

Tensors new_like(std::string_view name, const Tensors& tensors, Device device) {
  Tensors places;
  for (const Tensor& x : tensors) {
    if (!x.defined() || x.device() != device) {
      throw TypeError("{}: in a graph on {}, all of {} must be there", name, device,
                      signature(tensors));
    }
    places.push_back(empty_like(x));
  }
  return places;
}

/// Skips what is undefined.
void copy_all(const Tensors& places, const Tensors& values) {
  for (size_t i = 0; i < places.size(); ++i) {
    if (values[i].defined()) places[i].copy_(values[i].detach());
  }
}

/// Captures `arm(0)` for when `flag` is true, and `arm(1)` for when it is false.
void choose(const Tensor& flag, const std::function<void(int)>& arm) {
  const Capture::Branch branch;
  backend(flag.device()).branch(flag, [&] { arm(0); }, [&] { arm(1); });
}

/// The backward function of a captured `cond`. Both branches keep their saved tensors, and only the
/// branch that was taken reads its own.
struct Branches {
  Gradients operator()(const Tensors& grads, Needs /*needs*/) const {
    const Tensors sums = Capture::on(flag.device()) != nullptr
                             ? captured_backward(grads)
                             : operations.backward(roots[flag.item<bool>() ? 0 : 1], grads);
    return {sums.begin(), sums.end()};
  }

  Tensors captured_backward(const Tensors& grads) const {
    Tensors sums;
    Tensors conditions;
    for (const auto& [node, output] : operations.exits()) {
      sums.push_back(zeros(node->outputs()[output].shape, node->outputs()[output].options));
      conditions.push_back(zeros({}, {DType::boolean, flag.device()}));
    }
    std::vector<int> sure_arms(sums.size());
    choose(flag, [&](int arm) {
      const Tensors reached = operations.backward(roots[arm], grads);
      copy_all(sums, reached);
      for (size_t i = 0; i < sums.size(); ++i) {
        if (!reached[i].defined()) continue;
        const Tensor condition = autograd::condition_of(reached[i]);
        conditions[i].copy_(condition.defined() ? Operand(condition) : true);
        if (!condition.defined()) ++sure_arms[i];
      }
    });
    for (size_t i = 0; i < sums.size(); ++i) {
      if (sure_arms[i] < 2) sums[i] = autograd::only_if(sums[i], conditions[i]);
    }
    return sums;
  }

  Tensor flag;
  autograd::Subgraph operations;
  std::array<std::vector<Edge>, 2> roots;
};

Tensors checked_turn(const TensorFunction& body, const Tensors& state) {
  Tensors next = body(state);
  if (signature(next) != signature(state)) {
    throw ShapeError("while_loop: the body turns {} into {}, but must keep shapes and types",
                     signature(state), signature(next));
  }
  return next;
}

/// Each iteration of a loop has this many call numbers for its random draws.
constexpr int64_t draws_per_turn = int64_t{1} << 32;

Tensors captured_loop(const std::function<Tensor(const Tensors&)>& condition,
                      const TensorFunction& body, const Tensors& first, const Tensor& flag,
                      const RandomState& random) {
  const Device device = flag.device();
  const Tensors state = new_like("while_loop", first, device);
  copy_all(state, first);
  const Tensor key = key_tensor(random, device).clone();
  const Tensor stride = tensor({int64_t{0}, draws_per_turn}).to(device);

  Tensors sources = first;
  backend(device).loop(flag, [&] {
    const Capture::Branch branch;
    const UseRandomKey turn(RandomState{.calls = random.calls, .tensor = key});
    Tensors next = checked_turn(body, state);
    sources.insert(sources.end(), next.begin(), next.end());
    // A result may be a view of another part of the state, as when the body swaps two tensors.
    for (Tensor& x : next) {
      if (std::ranges::count(state, x.storage(), &Tensor::storage) > 0) x = x.detach().clone();
    }
    copy_all(state, next);
    flag.copy_(as_flag("while_loop", condition(state)));
    key += stride;
  });
  return autograd::record("while_loop", sources, state, [](const Tensors&, Needs) -> Gradients {
    throw Error(
        "while_loop: no gradient can pass through a loop in a graph, which keeps only its last "
        "turn; detach() the results, or call the loop outside the graph");
  });
}

}  // namespace

Tensors cond(const Tensor& condition, const TensorFunction& then, const TensorFunction& otherwise,
             const Tensors& operands) {
  const Tensor flag = as_flag("cond", condition);
  const RandomState random = fork_draws();
  const auto run = [&](int arm) {
    const UseRandomKey own(random);
    return (arm == 0 ? then : otherwise)(operands);
  };
  if (Capture::on(flag.device()) == nullptr) return run(flag.item<bool>() ? 0 : 1);

  Branches branches{flag};
  Tensors outputs;
  choose(flag, [&](int arm) {
    const Tensors results = run(arm);
    if (arm == 0) outputs = new_like("cond", results, flag.device());
    if (signature(results) != signature(outputs)) {
      throw ShapeError("cond: one branch gives {} and the other {}; in a graph they must agree",
                       signature(outputs), signature(results));
    }
    copy_all(outputs, results);
    branches.roots[arm] = branches.operations.add_results(results);
  });
  return autograd::record("cond", branches.operations.stand_ins(flag.device()), outputs, branches);
}

Tensors while_loop(const std::function<Tensor(const Tensors&)>& condition,
                   const TensorFunction& body, Tensors state) {
  Tensor flag = as_flag("while_loop", condition(state));
  RandomState random = fork_draws();
  if (Capture::on(flag.device()) != nullptr) {
    return captured_loop(condition, body, state, flag, random);
  }
  for (; flag.item<bool>(); random.calls += draws_per_turn) {
    const UseRandomKey turn(random);
    state = checked_turn(body, own_state(std::move(state)));
    flag = as_flag("while_loop", condition(state));
  }
  return state;
}

}  // namespace troupe
