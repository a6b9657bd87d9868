#pragma once

// Operations on signals, [batch, channels, length], and images, [batch, channels, height, width].
// They compute what their namesakes in PyTorch do.

#include <cstdint>
#include <initializer_list>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// One number for every spatial dimension, or a list with one for each: `3` or `{3, 5}`.
struct Extent {
  Dims values;

  Extent() = default;
  Extent(int64_t all) : values{all} {}
  Extent(std::initializer_list<int64_t> each) : values(each) {}
  explicit Extent(const Dims& each) : values(each) {}
};

struct ConvOptions {
  Extent stride = 1;
  Extent padding = 0;  ///< Zeros on both sides.
  /// Lengthens a transposed convolution's result at the far side. It is less than the stride.
  Extent output_padding = 0;
  Extent dilation = 1;
  int64_t groups = 1;
};

/// `weight` is [out, in / groups, window...], and `bias` is [out] or undefined.
Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
              const ConvOptions& options = {});
Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
              const ConvOptions& options = {});

/// `weight` is [in, out / groups, window...].
Tensor conv_transpose1d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                        const ConvOptions& options = {});
Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                        const ConvOptions& options = {});

struct PoolOptions {
  Extent stride;       ///< By default the window's size.
  Extent padding = 0;  ///< At most half the window.
};

/// The first of equal values gets the gradient, and NaN counts as the largest.
Tensor max_pool1d(const Tensor& x, const Extent& size, const PoolOptions& options = {});
Tensor max_pool2d(const Tensor& x, const Extent& size, const PoolOptions& options = {});

/// The padding counts as zeros.
Tensor avg_pool1d(const Tensor& x, const Extent& size, const PoolOptions& options = {});
Tensor avg_pool2d(const Tensor& x, const Extent& size, const PoolOptions& options = {});

/// Pooling to a result of the given `size`. Of m windows over n pixels, window i covers the pixels
/// from floor(i n / m) up to ceil((i + 1) n / m). Maxima are chosen as in `max_pool2d`.
Tensor adaptive_avg_pool1d(const Tensor& x, const Extent& size);
Tensor adaptive_avg_pool2d(const Tensor& x, const Extent& size);
Tensor adaptive_max_pool1d(const Tensor& x, const Extent& size);
Tensor adaptive_max_pool2d(const Tensor& x, const Extent& size);

enum class Interpolation : uint8_t {
  nearest,
  bilinear,
  bilinear_aligned,  ///< The corner pixels keep their values: PyTorch's `align_corners`.
};

/// Images at another height and width, which may also be smaller.
Tensor upsample(const Tensor& x, const Extent& size, Interpolation mode = Interpolation::nearest);

}  // namespace troupe
