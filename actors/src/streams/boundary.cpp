#include "troupe/actors/boundary.hpp"

#include "troupe/tensor/conditional_gradient.hpp"

namespace troupe {
namespace {

/// `x` without history, laid out as it would be after a trip through a transport.
Tensor standard_layout(const Tensor& x) {
  if (!x.defined()) return x;
  if (!x.is_contiguous() || x.offset() != 0) return x.detach().clone();
  return {x.storage(), x.dtype(), x.shape(), contiguous_strides(x.shape())};
}

class SendNode final : public autograd::Node {
 public:
  explicit SendNode(const Tensors& tensors) : Node("send", tensors, {}) {}

  autograd::Gradients backward(const Tensors& grads) override {
    return {grads.begin(), grads.end()};
  }
};

}  // namespace

Send::Send(const Tensors& tensors) {
  Tensors recorded;
  for (const Tensor& tensor : tensors) {
    const bool differentiable = autograd::is_recorded({tensor});
    recorded.push_back(differentiable ? tensor : Tensor());
    values_.push_back(standard_layout(tensor));
    if (differentiable) values_.back().requires_grad_();
  }
  node_ = std::make_shared<SendNode>(recorded);
}

void Send::backward(const Tensors& gradients, const autograd::BackwardOptions& options) const {
  autograd::backward(node_->next_edges(), gradients, options);
}

class Recv::Node final : public autograd::Node {
 public:
  Node(const Tensors& tensors, std::function<void()> check)
      : autograd::Node("recv", {}, tensors), sums_(tensors.size()), check_(std::move(check)) {}

  autograd::Gradients backward(const Tensors& grads) override {
    if (check_) check_();
    for (size_t i = 0; i < grads.size(); ++i) {
      if (!grads[i].defined()) continue;
      const Tensor sum = autograd::add_gradient(sums_[i], grads[i]);
      sums_[i] = autograd::only_if(standard_layout(sum), autograd::condition_of(sum));
    }
    return {};
  }

  Tensors take() { return std::exchange(sums_, Tensors(sums_.size())); }

 private:
  Tensors sums_;
  std::function<void()> check_;
};

Recv::Recv(const Tensors& received, std::function<void()> check)
    : node_(std::make_shared<Node>(received, std::move(check))) {
  for (int i = 0; const Tensor& tensor : received) {
    const Tensor value = standard_layout(tensor);
    values_.push_back(autograd::is_recorded({tensor}) ? autograd::attach(value, node_, i) : value);
    ++i;
  }
}

const autograd::Node& Recv::node() const { return *node_; }

Tensors Recv::take_gradients() { return node_->take(); }

}  // namespace troupe
