#pragma once

#include "troupe/tensor/fused.hpp"

namespace troupe::gpu {

void convolution(const ConvolutionArgs& args);

}  // namespace troupe::gpu
