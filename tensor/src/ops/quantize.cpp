#include "troupe/tensor/quantize.hpp"

#include "core/layout.hpp"
#include "cpu/backend.hpp"
#include "cpu/recorder.hpp"
#include "ops/operand_types.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/rounded_weights.hpp"

namespace troupe {
namespace {

Tensor with_columns(const Tensor& x, int64_t columns, DType type) {
  Shape shape = x.shape();
  shape.back() = columns;
  return empty(shape, {type, x.device()});
}

Tensor dequantize_to(const Tensor& blocks, DType type) {
  const Tensor rows = blocks.rank() == 0 ? blocks.unsqueeze(0) : blocks;
  const Tensor out = with_columns(rows, rows.size(-1) * quantization_block, type);
  backend(out.device()).dequantize(as_rows(out), as_rows(rows.detach()));
  return out;
}

}  // namespace

Tensor quantize(const Tensor& weights, DType type) {
  if (!is_quantized(type)) throw TypeError("quantize: {} is no type of blocks; use q8 or q4", type);
  expect_floating("quantize", weights);
  if (!weights.device().is_cpu()) {
    return quantize(weights.to_host(weights.dtype()), type).to(weights.device());
  }
  if (weights.rank() == 0 || weights.size(-1) % quantization_block != 0) {
    throw ShapeError("quantize: the rows of {} do not divide into blocks of {}", weights.shape(),
                     quantization_block);
  }
  const Tensor out = with_columns(weights, weights.size(-1) / quantization_block, type);
  const auto rows = [](const Tensor& tensor) {
    const Tensor matrix = as_rows(tensor.detach());
    return cpu::Recorder::current() != nullptr ? cpu::Recorder::unowned(matrix) : matrix;
  };
  launch([to = rows(out), from = rows(weights)] { cpu::quantize_rows(to, from); });
  return out;
}

Tensor dequantize(const Tensor& blocks) {
  if (!is_quantized(blocks.dtype())) {
    throw TypeError("dequantize: {} is not quantized; convert it with to()", blocks.dtype());
  }
  return dequantize_to(blocks, DType::f32);
}

Tensor weight_as(const Tensor& weight, DType type) {
  if (is_quantized(weight.dtype())) {
    const bool is_direct = type == DType::bf16 && !weight.device().is_cpu();
    return dequantize_to(weight, is_direct ? type : DType::f32).to(type);
  }
  const Tensor rounded = type == DType::bf16 ? RoundedWeights::find(weight) : Tensor();
  return rounded.defined() ? rounded : weight.detach().to(type);
}

Tensor frozen_copy(const Tensor& matrix, DType type) {
  if (is_quantized(type)) return quantize(matrix, type);
  return empty_weight(matrix.shape(), {type, matrix.device()}).copy_(matrix.detach());
}

}  // namespace troupe
