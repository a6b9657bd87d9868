#include "troupe/tensor/shared_input.hpp"

namespace troupe {
namespace {
constexpr std::string_view shared_input_name = "shared_input";
}

Tensor shared_input(const Tensor& x) {
  if (x.device().is_cpu() || !autograd::is_recorded({x}) ||
      is_shared_input(autograd::gradient_edge(x))) {
    return x;
  }
  return autograd::record(
      shared_input_name, {x}, x.detach(),
      [](const Tensor& grad, autograd::Needs) -> autograd::Gradients { return {grad}; });
}

bool is_shared_input(const autograd::Edge& edge) {
  return edge.node && edge.node->name() == shared_input_name;
}

}  // namespace troupe
