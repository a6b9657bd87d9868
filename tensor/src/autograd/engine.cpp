// Runs a recorded graph backward.
//
// A node is always recorded after its inputs, so falling sequence numbers are a topological order.
// They also fix the order in which gradients add up, whatever the threads and addresses were.
//
// A node runs on the stream that recorded it, and so does the adding up of its gradients. That
// stream first waits for the one that each gradient comes from.

#include <algorithm>
#include <map>

#include "core/capture.hpp"
#include "core/guards.hpp"
#include "core/history.hpp"
#include "core/layout.hpp"
#include "troupe/tensor/autograd.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/conditional_gradient.hpp"
#include "troupe/tensor/copy_wait.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/elementwise.hpp"
#include "troupe/tensor/shared_input.hpp"
#include "troupe/tensor/sweep.hpp"

namespace troupe::autograd {
namespace {

/// Adds `term` to `sum`, which may be undefined.
void add_to(Tensor& sum, const Gradient& term, const Node::Output& like) {
  Tensor values = term.tensor();
  if (!values.defined()) term.write(values = empty(like.shape, like.options), false);
  sum = add_gradient(sum, only_if(values, term.condition()));
}

/// The same for a recipe and a defined `sum`, without a temporary.
void add_in_place(Tensor& sum, const Gradient& term) {
  const bool is_own = sum.storage().use_count() == 1 && sum.is_contiguous();
  const Tensor total = is_own ? sum.detach() : sum.clone();
  term.write(total, true);
  sum = only_if(total, any_exists({sum, only_if(total, term.condition())}));
}

/// `gradient` where `condition` holds, and zeros otherwise. In a graph, a node that a direct call
/// would have skipped runs on zero gradients, and may turn them into NaN.
Gradient masked(const Gradient& gradient, const Tensor& condition) {
  if (gradient.tensor().defined()) return where(condition, gradient.tensor(), 0);
  return Gradient([=](const Tensor& sum, bool accumulate) {
    const auto skip = [&] {
      if (!accumulate) sum.copy_(0);
    };
    backend(sum.device())
        .branch(condition.reshape({1}), [&] { gradient.write(sum, accumulate); }, skip);
  });
}

/// Reads the leaf without the guards noticing. An accumulator may be destroyed at any time, so a
/// graph must not depend on the accumulator's handle.
Tensor leaf_of(const Accumulator& accumulator) {
  const Guards::Scope unwatched(nullptr);
  return accumulator.leaf();
}

/// The stream on which `node` runs. During a capture, every node on the captured device runs on the
/// capturing stream, wherever it was recorded.
StreamPtr stream_of(const Node& node) {
  const Device device = node.stream()->device();
  return Capture::on(device) != nullptr ? current_stream(device) : node.stream();
}

}  // namespace

class Sweep::Pass {
 public:
  explicit Pass(BackwardOptions options) : options_(std::move(options)) {}

  void stop_at(std::vector<Edge> exits) {
    exits_ = std::move(exits);
    at_exits_.assign(exits_.size(), {});
  }
  const Tensors& at_exits() const { return at_exits_; }
  void check_with(std::function<void()> check) { check_ = std::move(check); }

  void start(const Edge& root, const Tensor& grad) {
    if (!grad.defined()) return;
    callers_ = current_stream(grad.device());
    send("backward", callers_, root, grad, {});
  }

  void run_down_to(uint64_t sequence) {
    while (!waiting_.empty() && waiting_.begin()->first >= sequence) {
      if (check_) check_();
      Task task = std::move(waiting_.extract(waiting_.begin()).mapped());
      Node& node = *task.node;
      Gradients gradients;
      on(stream_of(node), [&] { gradients = node.backward(task.grads); });
      const Tensor condition = any_exists(task.grads);
      task.grads.clear();
      if (!options_.retain_graph) node.release();

      const std::vector<Edge>& edges = node.next_edges();
      if (gradients.size() != edges.size()) {
        throw Error("{}: backward returned {} gradients for {} inputs", node.name(),
                    gradients.size(), edges.size());
      }
      for (size_t i = 0; i < edges.size(); ++i) {
        send(node.name(), stream_of(node), edges[i], std::move(gradients[i]), condition);
      }
    }
    for (const StreamPtr& other : others_) wait_stream(current_stream(other->device()), other);
  }

 private:
  struct Task {
    std::shared_ptr<Node> node;
    Tensors grads;
  };

  void on(const StreamPtr& stream, const auto& work) {
    std::optional<UseStream> scope;
    if (stream != callers_) {
      if (std::ranges::count(others_, stream) == 0) others_.push_back(stream);
      scope.emplace(stream);
    }
    work();
  }

  /// `condition` says when a direct call would have run the sender; undefined means always.
  void send(std::string_view sender, const StreamPtr& source, const Edge& edge, Gradient gradient,
            const Tensor& condition) {
    if (!edge.node || !gradient.defined()) return;
    wait_stream(stream_of(*edge.node), source);
    on(stream_of(*edge.node), [&] { receive(sender, edge, std::move(gradient), condition); });
  }

  void receive(std::string_view sender, const Edge& edge, Gradient gradient,
               const Tensor& condition) {
    const Node::Output& wanted = edge.node->outputs()[edge.output];
    const Tensor own_condition = condition_of(gradient.tensor());
    if (const Tensor given = gradient.tensor(); given.defined()) {
      if (given.shape() != wanted.shape) {
        throw ShapeError("{}: the gradient {} does not fit the tensor {}", sender, given.shape(),
                         wanted.shape);
      }
      gradient = given.detach().to(wanted.options);
    }
    // A gradient's own condition is derived from the sender's, so it is the stricter of the two.
    if (own_condition.defined()) {
      gradient.set_condition(own_condition);
    } else if (condition.defined()) {
      gradient = masked(gradient, condition);
      gradient.set_condition(condition);
    }

    if (const auto exit = std::ranges::find(exits_, edge); exit != exits_.end()) {
      add_to(at_exits_[exit - exits_.begin()], gradient, wanted);
      return;
    }
    if (const auto* accumulator = dynamic_cast<const Accumulator*>(edge.node.get())) {
      options_.sink(leaf_of(*accumulator), std::move(gradient));
      return;
    }
    Task& task = waiting_[edge.node->sequence()];
    if (!task.node) task = {edge.node, Tensors(edge.node->outputs().size())};
    Tensor& sum = task.grads[edge.output];
    if (sum.defined() && !gradient.tensor().defined() && is_shared_input(edge)) {
      add_in_place(sum, gradient);
    } else {
      add_to(sum, gradient, wanted);
    }
  }

  BackwardOptions options_;
  std::function<void()> check_;
  std::vector<Edge> exits_;
  Tensors at_exits_;
  std::map<uint64_t, Task, std::greater<>> waiting_;
  StreamPtr callers_;
  std::vector<StreamPtr> others_;  // The streams that the pass has used, besides the caller's.
};

Sweep::Sweep(BackwardOptions options) : pass_(std::make_unique<Pass>(std::move(options))) {}
Sweep::~Sweep() = default;

void Sweep::stop_at(std::vector<Edge> exits) { pass_->stop_at(std::move(exits)); }
void Sweep::check_with(std::function<void()> check) { pass_->check_with(std::move(check)); }
const Tensors& Sweep::at_exits() const { return pass_->at_exits(); }

void Sweep::feed(const std::vector<Edge>& edges, const Tensors& grads) {
  if (edges.size() != grads.size()) {
    throw Error("backward: {} gradients were given for {} roots", grads.size(), edges.size());
  }
  const NoGrad no_grad;
  for (size_t i = 0; i < edges.size(); ++i) pass_->start(edges[i], grads[i]);
}

void Sweep::run_down_to(uint64_t sequence) {
  const NoGrad no_grad;
  pass_->run_down_to(sequence);
}

void Sweep::finish() { run_down_to(0); }

void Gradient::write(const Tensor& sum, bool accumulate) const {
  if (recipe_) {
    begin_write("backward", sum);
    recipe_(sum, accumulate);
  } else if (accumulate) {
    sum += tensor_;
  } else {
    sum.copy_(tensor_);
  }
}

Tensor empty_sum(const Tensor& leaf) {
  return leaf.is_contiguous() ? empty_like(leaf) : empty_weight(leaf.shape(), leaf.options());
}

void accumulate_grad(const Tensor& leaf, const Gradient& gradient) {
  const NoGrad no_grad;
  if (Capture* capture = Capture::on(leaf.device()))
    capture->note_addition(leaf, gradient.condition());
  if (leaf.history().keep(leaf, gradient.rows())) return;
  if (const Tensor& sum = peek_grad(leaf); sum.defined()) {
    gradient.write(sum, true);
    return;
  }
  // The first gradient overwrites, which spares a pass that fills the sum with zeros.
  const Tensor sum = empty_sum(leaf);
  gradient.write(sum, false);
  leaf.history().grad = sum;
}

LeafSink DeferredGradients::sink() {
  return [this](const Tensor& leaf, Gradient gradient) {
    pending_.emplace_back(leaf, std::move(gradient));
  };
}

void DeferredGradients::accumulate() {
  for (auto& [leaf, gradient] : std::exchange(pending_, {})) {
    accumulate_grad(leaf, std::exchange(gradient, {}));  // Frees each recipe's operands right away.
  }
}

void backward(const std::vector<Edge>& roots, const Tensors& grads,
              const BackwardOptions& options) {
  Sweep sweep(options);
  sweep.feed(roots, grads);
  sweep.finish();
}

Tensors grad(const Tensor& output, const Tensors& leaves, bool retain_graph) {
  if (output.numel() != 1) throw ShapeError("grad: {} is not one element", output.shape());
  Tensors leaders;
  for (const Tensor& leaf : leaves) {
    if (dynamic_cast<const Accumulator*>(gradient_edge(leaf).node.get()) == nullptr) {
      throw Error("grad: the tensor {} is not a leaf that requires a gradient", leaf.shape());
    }
    leaders.push_back(leaf.leader());
  }
  Tensors sums(leaves.size());
  const auto collect = [&](const Tensor& leaf, const Gradient& gradient) {
    for (size_t i = 0; i < leaves.size(); ++i) {
      if (leaders[i].is(leaf)) add_to(sums[i], gradient, {leaf.shape(), leaf.options()});
    }
  };
  backward({gradient_edge(output)}, {ones_like(output)}, {retain_graph, collect});
  return sums;
}

}  // namespace troupe::autograd
