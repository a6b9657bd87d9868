// Resizes images one dimension at a time, by looking up rows and mixing them.

#include <algorithm>
#include <vector>

#include "nn/window.hpp"
#include "ops/operand_types.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe {
namespace {

/// The position, in a source of `from` pixels, of the centre of pixel `i` in a result of `to`
/// pixels.
double source_position(int64_t i, int64_t from, int64_t to, Interpolation mode) {
  const auto ratio = [](int64_t a, int64_t b) {
    return static_cast<double>(a) / static_cast<double>(b);
  };
  if (mode == Interpolation::bilinear_aligned) return to == 1 ? 0 : ratio(i * (from - 1), to - 1);
  return std::max(ratio((2 * i + 1) * from, 2 * to) - 0.5, 0.0);
}

Tensor resample(const Tensor& x, int dim, int64_t to, Interpolation mode) {
  const int64_t from = x.size(dim);
  std::vector<int64_t> before(to);
  if (mode == Interpolation::nearest) {
    for (int64_t i = 0; i < to; ++i) before[i] = i * from / to;
    return index_select(x, dim, tensor(before).to(x.device()));
  }

  std::vector<double> fractions(to);
  for (int64_t i = 0; i < to; ++i) {
    const double position = source_position(i, from, to, mode);
    before[i] = static_cast<int64_t>(position);
    fractions[i] = position - static_cast<double>(before[i]);
  }
  Shape along{1, 1, 1, 1};
  along[dim] = to;
  const Tensor fraction = tensor(fractions, along).to(x.options());
  const Tensor index = tensor(before).to(x.device());
  return index_select(x, dim, index) * (1 - fraction) +
         index_select(x, dim, minimum(index + 1, from - 1)) * fraction;
}

}  // namespace

Tensor upsample(const Tensor& x, const Extent& size, Interpolation mode) {
  image_shape("upsample", 2, x);
  const auto [height, width] = per_axis("upsample", "size", 2, size, 1);
  // With the columns outermost, a lookup moves long runs of elements rather than single ones.
  const Tensor columns = x.to(compute_type(x.dtype())).permute({3, 0, 1, 2});
  const Tensor wider = resample(columns, 0, width, mode).permute({1, 2, 3, 0});
  return resample(wider, 2, height, mode).to(x.dtype());
}

}  // namespace troupe
