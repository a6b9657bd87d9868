#include "layers/activation.hpp"

#include <map>

#include "troupe/tensor/elementwise.hpp"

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

}  // namespace troupe::lm
