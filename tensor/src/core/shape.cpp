#include "troupe/tensor/shape.hpp"

namespace troupe {
namespace {

void expect_rank(size_t rank) {
  if (rank > max_rank)
    throw ShapeError("a tensor has at most {} dimensions, not {}", max_rank, rank);
}

}  // namespace

Dims::Dims(std::span<const int64_t> values) : size_(static_cast<int>(values.size())) {
  expect_rank(values.size());
  std::ranges::copy(values, values_.begin());
}

void Dims::insert(int position, int64_t value) {
  expect_rank(size_ + 1);
  for (int i = size_++; i > position; --i) values_[i] = values_[i - 1];
  values_[position] = value;
}

void Dims::erase(int position) {
  for (int i = position + 1; i < size_; ++i) values_[i - 1] = values_[i];
  --size_;
}

int64_t Dims::product() const {
  // The bound leaves room for the size in bytes, and holds for the strides of an empty tensor too.
  constexpr int64_t limit = INT64_MAX / 16;
  int64_t product = 1;
  bool has_zero = false;
  for (const int64_t size : *this) {
    if (size < 0) throw ShapeError("the shape {} has a negative size", *this);
    has_zero |= size == 0;
    if (__builtin_mul_overflow(product, std::max<int64_t>(size, 1), &product) || product > limit) {
      throw ShapeError("the shape {} has too many elements", *this);
    }
  }
  return has_zero ? 0 : product;
}

std::string to_string(const Dims& dims) {
  std::string text;
  for (const int64_t value : dims) text += fmt::format("{}{}", text.empty() ? "" : ", ", value);
  return "(" + text + ")";
}

Strides contiguous_strides(const Shape& shape) {
  Strides strides = shape;
  int64_t stride = 1;
  for (int d = shape.size() - 1; d >= 0; --d) {
    strides[d] = stride;
    stride *= std::max<int64_t>(shape[d], 1);
  }
  return strides;
}

Shape broadcast(std::string_view operation, const Shape& a, const Shape& b) {
  Shape result = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  const int lead = result.size() - shorter.size();
  for (int d = 0; d < shorter.size(); ++d) {
    int64_t& size = result[lead + d];
    if (size == 1) {
      size = shorter[d];
    } else if (shorter[d] != 1 && shorter[d] != size) {
      throw ShapeError("{}: the shapes {} and {} do not broadcast", operation, a, b);
    }
  }
  return result;
}

void detail::refuse_dim(std::string_view operation, int64_t dim, int rank) {
  throw ShapeError("{}: there is no dimension {} among {}", operation, dim, rank);
}

}  // namespace troupe
