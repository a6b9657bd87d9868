#include "graph/graph_gradient.hpp"

#include "core/history.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe {
namespace {

/// All graphs share one buffer per leaf, so that a gradient adds up over several graphs without a
/// copy.
std::shared_ptr<const Tensor> gradient_buffer(const Tensor& leaf) {
  std::shared_ptr<const Tensor> buffer = leaf.history().graph_buffer.lock();
  if (buffer) return buffer;
  leaf.history().graph_buffer = buffer = std::make_shared<Tensor>(autograd::empty_sum(leaf));
  buffer->history().is_graph_memory = true;
  return buffer;
}

}  // namespace

GraphGradient::GraphGradient(const Capture::Leaf& rehearsed)
    : use_{rehearsed.tensor}, had_gradient_(rehearsed.earlier_grad.defined()) {
  if (had_gradient_ || !rehearsed.is_read_first) buffer_ = gradient_buffer(leaf());
  if (rehearsed.may_be_missed) use_.is_reached = empty({}, {DType::boolean, leaf().device()});
}

Capture::Leaf GraphGradient::bind() const {
  Capture::Leaf note = use_;
  note.earlier_grad = std::exchange(leaf().history().grad, buffer_ ? *buffer_ : Tensor());
  return note;
}

void GraphGradient::settle(const Capture::Leaf& captured, const Footprint& memory) {
  if (captured.is_set_in_branch) {
    throw Error(
        "Graph: the work gives the tensor {} a new grad() in a branch or a loop, which a replay "
        "cannot follow; use autograd::grad there",
        leaf().shape());
  }
  use_ = captured;
  use_.earlier_grad = Tensor();
  writes_buffer_ = buffer_ && memory.written.contains(buffer_->storage());
  result_ = leaf().history().grad;
  if (result_.defined() && memory.made.contains(result_.storage())) {
    result_.history().is_graph_memory = true;
  }
}

bool GraphGradient::fits() const {
  return !use_.is_read_first || autograd::peek_grad(leaf()).defined() == had_gradient_;
}

void GraphGradient::before_replay() const {
  const Tensor& before = autograd::peek_grad(leaf());
  if (buffer_ && !before.is(*buffer_)) buffer_->copy_(before.defined() ? Operand(before) : 0);
  if (use_.is_reached.defined()) use_.is_reached.copy_(false);
}

void GraphGradient::after_replay() const {
  Tensor& gradient = leaf().history().grad;
  const bool is_handed_out =
      gradient.defined() && !gradient.history().is_graph_memory && !gradient.is_only_handle();
  if (is_handed_out && writes_buffer_) gradient.copy_(*buffer_);
  if (!use_.is_set && (is_handed_out || !writes_buffer_) && gradient.defined()) return;
  const bool exists = use_.is_sure || (gradient.defined() && !use_.is_set) ||
                      (use_.is_reached.defined() && use_.is_reached.item<bool>());
  gradient = exists ? result_ : Tensor();
  if (use_.is_set) leaf().history().context_gradient = autograd::ContextGradient::none;
}

}  // namespace troupe
