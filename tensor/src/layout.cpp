#include "layout.hpp"

#include "capture.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/precision.hpp"

namespace troupe {

void expect_floating(std::string_view operation, const Tensor& x) {
  if (!is_floating(x.dtype()))
    throw TypeError("{}: {} is not floating point", operation, x.dtype());
}

void expect_same_device(std::string_view operation, const Tensor& a, const Tensor& b) {
  if (a.device() != b.device()) {
    throw TypeError("{}: one tensor is on {} and another on {}", operation, a.device(), b.device());
  }
}

void expect_same_options(std::string_view operation, const Tensor& a, const Tensor& b) {
  expect_same_device(operation, a, b);
  if (a.dtype() != b.dtype()) {
    throw TypeError("{}: one tensor is {} and another {}; convert one with to()", operation,
                    a.dtype(), b.dtype());
  }
}

DType product_type(std::string_view operation, std::initializer_list<Tensor> operands) {
  const auto rounds = [](const Tensor& x) {
    return !x.defined() || x.dtype() == DType::f32 || x.dtype() == DType::bf16;
  };
  const bool mixed =
      current_precision() == Precision::bf16 && std::ranges::all_of(operands, rounds);
  const Tensor& first = *operands.begin();
  for (const Tensor& x : operands) {
    if (x.defined()) (mixed ? expect_same_device : expect_same_options)(operation, first, x);
  }
  return mixed ? DType::bf16 : first.dtype();
}

void begin_write(std::string_view operation, const Tensor& x) {
  for (int d = 0; d < x.rank(); ++d) {
    if (x.size(d) > 1 && x.stride(d) == 0) {
      throw ShapeError("{}: the elements of an expanded tensor share memory; clone() it first",
                       operation);
    }
  }
  if (Capture* capture = Capture::current()) {
    capture->expect_within_reach("change", x);
    capture->memory().written.insert(x.storage());
  }
  x.storage()->mark_changed();
}

Tensor as_index(std::string_view operation, const Tensor& index) {
  if (index.dtype() != DType::i64 && index.dtype() != DType::i32) {
    throw TypeError("{}: indices are i64 or i32, not {}", operation, index.dtype());
  }
  return index.to(DType::i64);
}

Tensor as_rows(const Tensor& x) {
  if (x.rank() == 0) return x.view({1, 1});
  return x.reshape({x.shape().slice(0, x.rank() - 1).product(), x.size(-1)});
}

Tensor with_contiguous_rows(const Tensor& x) {
  return x.size(-1) == 1 || x.stride(-1) == 1 ? x : x.clone();
}

Tensor empty_weight(const Shape& shape, TensorOptions options) {
  constexpr int64_t aliasing_period = 1024;
  constexpr int64_t cache_line = 64;
  const int64_t element = size_of(options.dtype);
  if (shape.size() != 2 || shape.product() == 0 || shape[1] * element % aliasing_period != 0) {
    return empty(shape, options);
  }
  return empty({shape[0], shape[1] + cache_line / element}, options).narrow(1, 0, shape[1]);
}

}  // namespace troupe
