#include "troupe/tensor/quantize.hpp"

#include "core/layout.hpp"
#include "cpu/kernels/quantize.hpp"
#include "cpu/recorder.hpp"
#include "ops/operand_types.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe {
namespace {

using RowKernel = void (*)(const Tensor& out, const Tensor& in);

/// A new tensor of `type`, in which `kernel` turns each row of `x` into `columns` elements.
Tensor convert_rows(RowKernel kernel, const Tensor& x, int64_t columns, DType type) {
  Shape shape = x.shape();
  shape.back() = columns;
  const Tensor out = empty(shape, type);
  const auto rows = [](const Tensor& tensor) {
    const Tensor matrix = as_rows(tensor.detach());
    return cpu::Recorder::current() != nullptr ? cpu::Recorder::unowned(matrix) : matrix;
  };
  launch([kernel, to = rows(out), from = rows(x)] { kernel(to, from); });
  return out;
}

}  // namespace

Tensor quantize(const Tensor& weights, DType type) {
  if (!is_quantized(type)) throw TypeError("quantize: {} is no type of blocks; use q8 or q4", type);
  expect_floating("quantize", weights);
  if (!weights.device().is_cpu()) {
    throw TypeError("quantize: the weights are on {}, and only the CPU computes with blocks",
                    weights.device());
  }
  if (weights.rank() == 0 || weights.size(-1) % quantization_block != 0) {
    throw ShapeError("quantize: the rows of {} do not divide into blocks of {}", weights.shape(),
                     quantization_block);
  }
  return convert_rows(cpu::quantize_rows, weights, weights.size(-1) / quantization_block, type);
}

Tensor dequantize(const Tensor& blocks) {
  if (!is_quantized(blocks.dtype())) {
    throw TypeError("dequantize: {} is not quantized; convert it with to()", blocks.dtype());
  }
  const Tensor rows = blocks.rank() == 0 ? blocks.unsqueeze(0) : blocks;
  return convert_rows(cpu::dequantize_rows, rows, rows.size(-1) * quantization_block, DType::f32);
}

Tensor frozen_copy(const Tensor& matrix, DType type) {
  if (is_quantized(type)) return quantize(matrix, type);
  return empty_weight(matrix.shape(), {type, matrix.device()}).copy_(matrix.detach());
}

}  // namespace troupe
