#pragma once

#include <string>

#include "troupe/tensor/tensor.hpp"

namespace troupe::lm {

using Activation = Tensor (*)(const Tensor&);

/// By its name in `transformers`. Throws an `InputError` for an unknown one.
Activation find_activation(const std::string& name);

/// What lies between an MLP's projections. A gated MLP's gate and value are two results, or one.
Tensor activate_inner(Activation activate, const Tensors& projected, bool gated);

}  // namespace troupe::lm
