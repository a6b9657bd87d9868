#pragma once

#include <string>

#include "troupe/tensor/tensor.hpp"

namespace troupe::lm {

using Activation = Tensor (*)(const Tensor&);

/// By its name in `transformers`. Throws an `InputError` for an unknown one.
Activation find_activation(const std::string& name);

}  // namespace troupe::lm
