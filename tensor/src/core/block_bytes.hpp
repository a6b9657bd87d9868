#pragma once

#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// Views quantized blocks [...] as u8 [..., bytes in a block], which kernels know how to move.
inline Tensor block_bytes(const Tensor& blocks) {
  const int64_t size = size_of(blocks.dtype());
  Shape shape = blocks.shape();
  Strides strides;
  for (const int64_t stride : blocks.strides()) strides.push_back(stride * size);
  shape.push_back(size);
  strides.push_back(1);
  return {blocks.storage(), DType::u8, shape, strides, blocks.offset() * size};
}

}  // namespace troupe
