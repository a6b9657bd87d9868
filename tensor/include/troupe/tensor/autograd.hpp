#pragma once

// Each thread records its own operations, and several may record through the same leaves. A
// backward pass runs on the thread that calls it. Two passes that share an operation or add to the
// same leaf must not overlap.

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "troupe/tensor/row_gradient.hpp"
#include "troupe/tensor/stream.hpp"
#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// Whether the calling thread's operations are recorded for backward.
bool grad_enabled();

/// Turns recording on or off until the scope ends.
class [[nodiscard]] GradMode {
 public:
  explicit GradMode(bool enabled);
  GradMode(const GradMode&) = delete;
  GradMode& operator=(const GradMode&) = delete;
  ~GradMode();

 private:
  bool outer_;
};

struct [[nodiscard]] NoGrad : GradMode {
  NoGrad() : GradMode(false) {}
};

namespace autograd {

/// A tensor kept for backward. Reading it throws if its memory was changed in place meanwhile.
class Saved {
 public:
  Saved() = default;
  explicit Saved(const Tensor& tensor);
  const Tensor& operator*() const;
  const Tensor* operator->() const { return &**this; }

 private:
  Tensor tensor_;
  uint64_t version_ = 0;
  uint64_t capture_ = 0;
};

/// The gradient of one input: none, a tensor, or a recipe. A recipe writes straight into a weight's
/// sum, without a temporary, and a split backward pass can leave it for later.
class Gradient {
 public:
  /// Adds the gradient to `sum` if `accumulate`, and otherwise overwrites `sum` with it.
  using Recipe = std::function<void(const Tensor& sum, bool accumulate)>;

  Gradient() = default;
  Gradient(Tensor tensor) : tensor_(std::move(tensor)) {}
  explicit Gradient(Recipe recipe) : recipe_(std::move(recipe)) {}
  /// Troupe's own, like `rows()`: a recipe that adds to only the given rows of the sum.
  Gradient(Recipe recipe, RowGradient rows) : recipe_(std::move(recipe)), rows_(std::move(rows)) {}

  bool defined() const { return tensor_.defined() || recipe_ != nullptr; }
  /// Undefined for a recipe.
  const Tensor& tensor() const { return tensor_; }
  const RowGradient& rows() const { return rows_; }
  void write(const Tensor& sum, bool accumulate) const;

  /// Troupe's own; see conditional_gradient.hpp.
  const Tensor& condition() const { return condition_; }
  void set_condition(Tensor condition) { condition_ = std::move(condition); }

 private:
  Tensor condition_;
  Tensor tensor_;
  Recipe recipe_;
  RowGradient rows_;
};

using Gradients = std::vector<Gradient>;

class Node;

/// Where an input's gradient goes. `node` is null if the input needs none.
struct Edge {
  std::shared_ptr<Node> node;
  int output = 0;  ///< Which of `node`'s outputs the input was.

  friend bool operator==(const Edge&, const Edge&) = default;
};

/// Tells a backward function which inputs need a gradient.
class Needs {
 public:
  explicit Needs(const std::vector<Edge>& edges) : edges_(&edges) {}
  bool operator[](size_t input) const { return (*edges_)[input].node != nullptr; }

 private:
  const std::vector<Edge>* edges_;
};

/// Troupe's own: one recorded operation. `record` makes these.
class Node {
 public:
  struct Output {
    Shape shape;
    TensorOptions options;
  };

  /// `name` must outlive the node, as a string literal does.
  Node(std::string_view name, const Tensors& inputs, const Tensors& outputs);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  virtual ~Node();

  std::string_view name() const { return name_; }
  const std::vector<Edge>& next_edges() const { return next_; }
  const std::vector<Output>& outputs() const { return outputs_; }
  /// Later nodes have higher numbers. A backward pass runs nodes from the highest number down.
  uint64_t sequence() const { return sequence_; }
  /// The stream that was current when the node was recorded. Its backward function runs there.
  const StreamPtr& stream() const { return stream_; }

  /// Takes one gradient per output, undefined where that output went unused, and returns one
  /// gradient per input.
  virtual Gradients backward(const Tensors& grads) = 0;
  /// Frees what `backward` needed.
  virtual void release() {}

 private:
  std::string_view name_;
  std::vector<Edge> next_;
  std::vector<Output> outputs_;
  StreamPtr stream_;
  uint64_t sequence_;
};

/// Troupe's own: the node at which a leaf's gradients arrive.
class Accumulator final : public Node {
 public:
  explicit Accumulator(const Tensor& leaf) : Node("accumulate", {}, {leaf}), leaf_(leaf) {}
  const Tensor& leaf() const { return leaf_; }
  Gradients backward(const Tensors& /*grads*/) override { return {}; }

 private:
  Tensor leaf_;
};

/// Where `tensor`'s gradient goes: to the operation that made it, or to its accumulator.
Edge gradient_edge(const Tensor& tensor);

/// Troupe's own: a new handle on `tensor`'s memory, as output number `output` of `node`.
Tensor attach(const Tensor& tensor, std::shared_ptr<Node> node, int output);

/// Whether an operation on `inputs` would be recorded. Undefined inputs are ignored.
bool is_recorded(const Tensors& inputs);

using Backward = std::function<Gradients(const Tensor& grad, Needs needs)>;
using BackwardOfMany = std::function<Gradients(const Tensors& grads, Needs needs)>;

/// Gives a result its gradient. This is how built-in and custom functions alike are written:
///
///     Tensor cube(const Tensor& x) {
///       const Tensor y = x.detach() * square(x.detach());
///       return record("cube", {x}, y, [x = Saved(x)](const Tensor& grad, Needs) -> Gradients {
///         return {3 * square(*x) * grad};
///       });
///     }
///
/// `backward` returns one gradient per input, in that input's shape, and is not itself recorded.
/// Any other count or shape makes the pass throw. `name` must last, as a string literal does.
Tensor record(std::string_view name, const Tensors& inputs, const Tensor& output,
              Backward backward);
/// Records an operation with several outputs. An output that went unused has an undefined gradient.
Tensors record(std::string_view name, const Tensors& inputs, Tensors outputs,
               BackwardOfMany backward);

/// Receives each gradient that reaches a leaf, in an order that is the same on every run.
using LeafSink = std::function<void(const Tensor& leaf, Gradient gradient)>;

/// The usual sink: adds to `leaf.grad()` in place.
void accumulate_grad(const Tensor& leaf, const Gradient& gradient);

/// Splits a backward pass in two. Give the pass `sink()` to compute the input gradients now, and
/// call `accumulate()` later for the weight gradients. The sums come out bit for bit as in a whole
/// pass.
class DeferredGradients {
 public:
  /// The sink must not outlive this object.
  LeafSink sink();
  /// Adds what the sink has received to each leaf's `grad()`, and forgets it.
  void accumulate();

 private:
  std::vector<std::pair<Tensor, Gradient>> pending_;
};

struct BackwardOptions {
  bool retain_graph = false;
  LeafSink sink = accumulate_grad;
};

/// Sends `grads[i]` along `roots[i]` and on through the graph. Null edges and undefined gradients
/// are skipped. Any depth of graph works.
///
/// Whichever streams the graph spans, the pass acts like one operation on the caller's current
/// stream: it runs after the work already queued there, and before any work queued later.
void backward(const std::vector<Edge>& roots, const Tensors& grads,
              const BackwardOptions& options = {});

/// The gradient of a one-element `output` for each of `leaves`, undefined for a leaf that `output`
/// does not depend on. No `grad()` changes. Throws unless each of `leaves` is a leaf that requires
/// a gradient.
Tensors grad(const Tensor& output, const Tensors& leaves, bool retain_graph = false);

}  // namespace autograd
}  // namespace troupe
