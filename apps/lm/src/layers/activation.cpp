#include "layers/activation.hpp"

#include <map>

#include "troupe/tensor/elementwise.hpp"
#include "troupe/tensor/indexing.hpp"
#include "troupe/tensor/transformer.hpp"

namespace troupe::lm {

Activation find_activation(const std::string& name) {
  static const std::map<std::string, Activation> known{
      {"gelu", gelu},           {"gelu_new", gelu_tanh},
      {"gelu_fast", gelu_tanh}, {"gelu_pytorch_tanh", gelu_tanh},
      {"relu", relu},           {"silu", silu},
      {"swish", silu},          {"tanh", tanh}};
  const auto found = known.find(name);
  if (found == known.end()) throw InputError("the activation '{}' is not supported", name);
  return found->second;
}

Tensor activate_inner(Activation activate, const Tensors& projected, bool gated) {
  if (!gated) return activate(projected[0]);
  const Tensors pair = projected.size() == 1 ? chunk(projected[0], 2, -1) : projected;
  return activate == Activation{silu} ? swiglu(pair[0], pair[1]) : activate(pair[0]) * pair[1];
}

}  // namespace troupe::lm
