#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

#include "troupe/tensor/dtype.hpp"

namespace troupe {

inline constexpr int max_rank = 8;

/// One integer per dimension, stored inline. More than `max_rank` of them is a `ShapeError`.
/// Positions count from 0 and are not checked.
class Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<int64_t> values) : Dims(std::span(values.begin(), values.size())) {}
  explicit Dims(std::span<const int64_t> values);

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  int64_t& operator[](int i) { return values_[i]; }
  int64_t operator[](int i) const { return values_[i]; }
  int64_t& back() { return values_[size_ - 1]; }
  int64_t back() const { return values_[size_ - 1]; }
  const int64_t* begin() const { return values_.data(); }
  const int64_t* end() const { return values_.data() + size_; }

  void push_back(int64_t value) { insert(size_, value); }
  void insert(int position, int64_t value);
  void erase(int position);

  /// The values at positions [first, last).
  Dims slice(int first, int last) const { return Dims(std::span(begin() + first, begin() + last)); }

  /// The product of the values; a `ShapeError` if one is negative or the product overflows.
  int64_t product() const;

  friend bool operator==(const Dims& a, const Dims& b) { return std::ranges::equal(a, b); }

 private:
  std::array<int64_t, max_rank> values_{};
  int size_ = 0;
};

using Shape = Dims;
using Strides = Dims;  ///< In elements; never negative.

/// As "(2, 3)".
std::string to_string(const Dims& dims);

/// Row-major strides.
Strides contiguous_strides(const Shape& shape);

/// The shape that both broadcast to. Errors name `operation`.
Shape broadcast(std::string_view operation, const Shape& a, const Shape& b);

namespace detail {
[[noreturn]] void refuse_dim(std::string_view operation, int64_t dim, int rank);
}

/// `dim` as a position in [0, rank); negative ones count from the end. Errors name `operation`.
inline int wrap_dim(std::string_view operation, int64_t dim, int rank) {
  if (dim < -rank || dim >= rank) detail::refuse_dim(operation, dim, rank);
  return static_cast<int>(dim < 0 ? dim + rank : dim);
}

}  // namespace troupe

template <>
struct fmt::formatter<troupe::Dims> : troupe::FormatAsString {};
