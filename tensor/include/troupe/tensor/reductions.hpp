#pragma once

#include <initializer_list>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// The dimensions to reduce: one, a list, or by default all.
struct Over {
  Dims dims;

  Over() = default;
  Over(int dim) : dims{dim} {}
  Over(std::initializer_list<int64_t> dims) : dims(dims) {}
  explicit Over(const Dims& dims) : dims(dims) {}
};

// With `keepdim`, reduced dimensions stay, at size 1. A dimension that is listed twice is a
// `ShapeError`, and so is an extreme of no elements.

/// Integers and booleans sum to i64.
Tensor sum(const Tensor& x, const Over& over = {}, bool keepdim = false);
Tensor mean(const Tensor& x, const Over& over = {}, bool keepdim = false);
/// Divides by the count less `correction`.
Tensor var(const Tensor& x, const Over& over = {}, bool keepdim = false, int correction = 1);
Tensor stddev(const Tensor& x, const Over& over = {}, bool keepdim = false, int correction = 1);
/// The Euclidean norm.
Tensor norm(const Tensor& x, const Over& over = {}, bool keepdim = false);
Tensor logsumexp(const Tensor& x, const Over& over = {}, bool keepdim = false);
/// Equal extremes share the gradient, as in PyTorch's `amax` and `amin`.
Tensor max(const Tensor& x, const Over& over = {}, bool keepdim = false);
Tensor min(const Tensor& x, const Over& over = {}, bool keepdim = false);
/// The first extreme's position, in row-major order of the reduced dimensions.
Tensor argmax(const Tensor& x, const Over& over = {}, bool keepdim = false);
Tensor argmin(const Tensor& x, const Over& over = {}, bool keepdim = false);
Tensor any(const Tensor& x, const Over& over = {}, bool keepdim = false);
Tensor all(const Tensor& x, const Over& over = {}, bool keepdim = false);

/// Running sums along `dim`, which add up in f64. Integers and booleans give i64.
Tensor cumsum(const Tensor& x, int dim);

/// Undoes a broadcast from `shape`, by summing.
Tensor sum_to(const Tensor& x, const Shape& shape);

/// Whether the shapes are equal and every element is too. Both wait for the current stream.
bool equal(const Tensor& a, const Tensor& b);
bool allclose(const Tensor& a, const Tensor& b, double rtol = 1e-5, double atol = 1e-8);

}  // namespace troupe
