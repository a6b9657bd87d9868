#pragma once

#include "troupe/tensor/tensor.hpp"

namespace troupe::gpu {

void fft(const Tensor& signal, const Tensor& spectrum, bool inverse);

}  // namespace troupe::gpu
