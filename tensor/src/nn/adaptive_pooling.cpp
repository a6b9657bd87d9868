// Pools one dimension at a time.

#include <algorithm>
#include <vector>

#include "nn/window.hpp"
#include "ops/operand_types.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe {
namespace {

/// A tensor with one dimension cut into two: the windows, and the longest window's elements.
struct AdaptiveWindows {
  Tensor values;  ///< A shorter window repeats its last element.
  /// Broadcasts to `values`: false for those repeats. Undefined if the windows divide evenly.
  Tensor is_own;
};

AdaptiveWindows adaptive_windows(const Tensor& x, int dim, int64_t count) {
  const int64_t n = x.size(dim);
  Shape shape = x.shape();
  shape[dim] = count;
  if (n % count == 0) {
    shape.insert(dim + 1, n / count);
    return {x.reshape(shape)};
  }
  std::vector<int64_t> starts(count);
  std::vector<int64_t> sizes(count);
  for (int64_t i = 0; i < count; ++i) {
    starts[i] = i * n / count;
    sizes[i] = ((i + 1) * n + count - 1) / count - starts[i];
  }
  shape.insert(dim + 1, std::ranges::max(sizes));
  const Tensor steps = arange(shape[dim + 1], x.device());
  const Tensor lengths = tensor(sizes, {count, 1}).to(x.device());
  const Tensor positions = tensor(starts, {count, 1}).to(x.device()) + minimum(steps, lengths - 1);
  const Tensor is_own = steps < lengths;
  return {index_select(x, dim, positions.flatten()).view(shape),
          dim + 1 == x.rank() ? is_own : is_own.unsqueeze(2)};
}

Tensor window_means(const Tensor& x, int dim, int64_t count) {
  const auto [values, is_own] = adaptive_windows(x, dim, count);
  if (!is_own.defined()) return mean(values, dim + 1);
  return sum(where(is_own, values, 0), dim + 1) / sum(is_own, 1);
}

Tensor window_maxima(const Tensor& x, int dim, int64_t count) {
  const Tensor values = adaptive_windows(x, dim, count).values;
  return gather(values, dim + 1, argmax(values, dim + 1, true)).squeeze(dim + 1);
}

// The heights come first, since that adds whole rows at a time.
Tensor adaptive_avg_pool(std::string_view name, int axes, const Tensor& x, const Extent& size) {
  image_shape(name, axes, x);
  const auto [height, width] = per_axis(name, "size", axes, size, 1);
  const Tensor wide = x.to(compute_type(x.dtype()));
  return window_means(axes == 2 ? window_means(wide, 2, height) : wide, axes + 1, width)
      .to(x.dtype());
}

// The widths come first, so that of equal maxima the first in row-major order wins.
Tensor adaptive_max_pool(std::string_view name, int axes, const Tensor& x, const Extent& size) {
  image_shape(name, axes, x);
  const auto [height, width] = per_axis(name, "size", axes, size, 1);
  const Tensor rows = window_maxima(x, axes + 1, width);
  return axes == 2 ? window_maxima(rows, 2, height) : rows;
}

}  // namespace

Tensor adaptive_avg_pool1d(const Tensor& x, const Extent& size) {
  return adaptive_avg_pool("adaptive_avg_pool1d", 1, x, size);
}

Tensor adaptive_avg_pool2d(const Tensor& x, const Extent& size) {
  return adaptive_avg_pool("adaptive_avg_pool2d", 2, x, size);
}

Tensor adaptive_max_pool1d(const Tensor& x, const Extent& size) {
  return adaptive_max_pool("adaptive_max_pool1d", 1, x, size);
}

Tensor adaptive_max_pool2d(const Tensor& x, const Extent& size) {
  return adaptive_max_pool("adaptive_max_pool2d", 2, x, size);
}

}  // namespace troupe
