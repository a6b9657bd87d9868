#pragma once

#include "troupe/tensor/tensor.hpp"

namespace troupe::gpu {

/// `Backend::copy` on `device`, whose current stream does all the work.
void transfer(Device device, const Tensor& out, const Operand& source);

}  // namespace troupe::gpu
