// Records the graph. engine.cpp runs it.

#include "troupe/tensor/autograd.hpp"

#include <atomic>
#include <mutex>

#include "core/capture.hpp"
#include "core/history.hpp"
#include "troupe/tensor/sweep.hpp"

namespace troupe {

namespace {
thread_local bool recording = true;
}

bool grad_enabled() { return recording; }
GradMode::GradMode(bool enabled) : outer_(std::exchange(recording, enabled)) {}
GradMode::~GradMode() { recording = outer_; }

namespace autograd {
uint64_t next_sequence() {
  static std::atomic<uint64_t> count = 0;
  return ++count;
}

namespace {

/// Where an operation's gradients are computed: with its inputs, if it has any.
Device device_of(const Tensors& inputs, const Tensors& outputs) {
  for (const Tensors* tensors : {&inputs, &outputs}) {
    const auto first = std::ranges::find_if(*tensors, &Tensor::defined);
    if (first != tensors->end()) return first->device();
  }
  return {};
}

/// The stream for a new node to remember. A node may outlive a capture, whose stream is of no use
/// afterwards, so during a capture this is the stream that was current before.
const StreamPtr& lasting_stream(Device device) {
  const Capture* capture = Capture::on(device);
  return capture != nullptr ? capture->outer() : current_stream(device);
}

void note_saved(const Tensor& tensor) {
  Capture* capture = Capture::current();
  if (capture != nullptr && tensor.defined()) capture->memory().saved.insert(tensor.storage());
}

class FunctionNode final : public Node {
 public:
  FunctionNode(std::string_view name, const Tensors& inputs, const Tensors& outputs,
               BackwardOfMany function)
      : Node(name, inputs, outputs), function_(std::move(function)) {}

  Gradients backward(const Tensors& grads) override {
    if (!function_) {
      throw Error("backward: an earlier pass freed what {} saved; give that pass retain_graph",
                  name());
    }
    return function_(grads, Needs(next_edges()));
  }

  void release() override { function_ = nullptr; }

 private:
  BackwardOfMany function_;
};

}  // namespace

Saved::Saved(const Tensor& tensor) {
  if (!tensor.defined()) return;
  tensor_ = tensor.detach();
  version_ = tensor.storage()->version();
  capture_ = Capture::current_id();
  note_saved(tensor_);
}

const Tensor& Saved::operator*() const {
  // Each replay of a graph rewrites the tensors that the graph saved, so their versions show a
  // change in place only within the capture that saved them.
  const bool comparable = capture_ == 0 || capture_ == Capture::current_id();
  if (comparable && tensor_.defined() && tensor_.storage()->version() != version_) {
    throw Error("backward: a tensor {}{} was changed in place after it was saved; clone() it first",
                tensor_.dtype(), tensor_.shape());
  }
  note_saved(tensor_);
  return tensor_;
}

Node::Node(std::string_view name, const Tensors& inputs, const Tensors& outputs)
    : name_(name), stream_(lasting_stream(device_of(inputs, outputs))) {
  for (const Tensor& input : inputs) next_.push_back(gradient_edge(input));
  for (const Tensor& output : outputs) {
    outputs_.push_back(output.defined() ? Output{output.shape(), output.options()} : Output{});
  }
  sequence_ = next_sequence();  // Last, because `gradient_edge` may have made accumulators.
}

// Destroying a long chain by recursion would overflow the stack, so a node that is about to die
// hands its edges to this loop first.
Node::~Node() {
  std::vector<Edge> edges = std::move(next_);
  while (!edges.empty()) {
    const std::shared_ptr<Node> node = std::move(edges.back().node);
    edges.pop_back();
    if (node.use_count() != 1) continue;
    std::ranges::move(node->next_, std::back_inserter(edges));
    node->next_.clear();
  }
}

Edge gradient_edge(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  History& history = tensor.history();
  if (!history.leaf_requires_grad) return history.origin;

  static std::mutex mutex;  // Several threads may run one model's forward pass.
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Node> accumulator = history.accumulator.lock();
  if (!accumulator)
    history.accumulator = accumulator = std::make_shared<Accumulator>(tensor.leader());
  return {std::move(accumulator)};
}

const Tensor& peek_grad(const Tensor& leaf) {
  History& history = leaf.history();
  history.gather_rows(leaf);
  return history.grad;
}

void note_context_gradient(const Tensor& leaf, ContextGradient state) {
  leaf.history().context_gradient = state;
}

void note_fetched_copy(const Tensor& leaf, bool is_copy) {
  leaf.history().is_fetched_copy = is_copy;
}

bool is_fetched_copy(const Tensor& leaf) { return leaf.history().is_fetched_copy; }

Tensor attach(const Tensor& tensor, std::shared_ptr<Node> node, int output) {
  const Tensor alias = tensor.detach();
  if (is_floating(alias.dtype())) alias.history().origin = {std::move(node), output};
  return alias;
}

bool is_recorded(const Tensors& inputs) {
  return recording && std::ranges::any_of(inputs, [](const Tensor& input) {
           return input.defined() && input.requires_grad();
         });
}

Tensor record(std::string_view name, const Tensors& inputs, const Tensor& output,
              Backward backward) {
  if (!is_recorded(inputs)) return output;
  return record(name, inputs, Tensors{output},
                [backward = std::move(backward)](const Tensors& grads, Needs needs) {
                  return backward(grads[0], needs);
                })[0];
}

Tensors record(std::string_view name, const Tensors& inputs, Tensors outputs,
               BackwardOfMany backward) {
  if (!is_recorded(inputs)) return outputs;
  const auto node = std::make_shared<FunctionNode>(name, inputs, outputs, std::move(backward));
  for (int i = 0; i < std::ssize(outputs); ++i) {
    if (outputs[i].defined()) outputs[i] = attach(outputs[i], node, i);
  }
  return outputs;
}

}  // namespace autograd
}  // namespace troupe
