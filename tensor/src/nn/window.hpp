#pragma once

// What convolution and pooling share: a window that slides over images. Each position of the window
// is a *stop*, and gives one output pixel. A signal counts as an image of height 1, so `axes`, the
// number of spatial dimensions, matters only where arguments are read.

#include <array>
#include <string_view>

#include "troupe/tensor/fused.hpp"
#include "troupe/tensor/spatial.hpp"

namespace troupe {

/// The height and width that `extent` stands for. Each must be at least `least`, which is also the
/// height returned for a signal. Error messages call the extent `what`.
std::array<int64_t, 2> per_axis(std::string_view operation, std::string_view what, int axes,
                                const Extent& extent, int64_t least);

Window make_window(std::string_view operation, int axes, const Extent& size, const Extent& stride,
                   const Extent& padding, const Extent& dilation = 1);

/// Checks that `x` is a batch of signals or images, and gives [batch, channels, height, width].
Shape image_shape(std::string_view operation, int axes, const Tensor& x);
/// The inverse of `image_shape`: `image` without its height if `axes` is 1.
Shape with_axes(Shape image, int axes);

/// `image`, with the number of the window's stops in place of its height and width.
Shape swept_shape(std::string_view operation, int axes, Shape image, const Window& window);

/// What the window covers at each stop, without history, and as a view if there is no padding:
/// [batch, channels, window height, window width, stops down, stops across].
Tensor unfold(const Tensor& images, const Window& window, const Operand& padding);

/// The adjoint of `unfold`: images of `shape`, in which each pixel is the sum of its patches'
/// values.
Tensor fold(const Tensor& patches, const Window& window, const Shape& shape);

}  // namespace troupe
