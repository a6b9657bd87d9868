#include "nn/window.hpp"

#include "ops/operand_types.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe {
namespace {

int64_t stops(const WindowAxis& along, int64_t length) {
  return (length + 2 * along.padding - along.span()) / along.stride + 1;
}

Shape padded_shape(Shape image, const Window& window) {
  for (int axis = 0; axis < 2; ++axis) image[2 + axis] += 2 * window[axis].padding;
  return image;
}

Tensor without_padding(const Tensor& padded, const Window& window) {
  const auto& [down, across] = window;
  return padded.narrow(2, down.padding, padded.size(2) - 2 * down.padding)
      .narrow(3, across.padding, padded.size(3) - 2 * across.padding);
}

/// Patches overlap in this view wherever the window does.
Tensor patches_of(const Tensor& padded, const Window& window) {
  Shape shape = padded.shape();
  Strides strides = padded.strides();
  for (int axis = 0; axis < 2; ++axis) {
    const WindowAxis& along = window[axis];
    shape.push_back(stops(along, shape[2 + axis] - 2 * along.padding));
    strides.push_back(strides[2 + axis] * along.stride);
    shape[2 + axis] = along.size;
    strides[2 + axis] *= along.dilation;
  }
  return {padded.storage(), padded.dtype(), shape, strides, padded.offset()};
}

}  // namespace

std::array<int64_t, 2> per_axis(std::string_view operation, std::string_view what, int axes,
                                const Extent& extent, int64_t least) {
  constexpr int64_t most = INT32_MAX;  // So that a product of two cannot overflow.
  const Dims& values = extent.values;
  if (values.size() != 1 && values.size() != axes) {
    throw ShapeError("{}: the {} {} has {} numbers; give one, or one per spatial dimension",
                     operation, what, values, values.size());
  }
  for (const int64_t value : values) {
    if (value < least || value > most) {
      throw ShapeError("{}: the {} is {}, but must be from {} to {}", operation, what, value, least,
                       most);
    }
  }
  return {axes == 1 ? least : values[0], values.back()};
}

Window make_window(std::string_view operation, int axes, const Extent& size, const Extent& stride,
                   const Extent& padding, const Extent& dilation) {
  const auto sizes = per_axis(operation, "window size", axes, size, 1);
  const auto strides = per_axis(operation, "stride", axes, stride, 1);
  const auto paddings = per_axis(operation, "padding", axes, padding, 0);
  const auto dilations = per_axis(operation, "dilation", axes, dilation, 1);
  return {WindowAxis{sizes[0], strides[0], paddings[0], dilations[0]},
          WindowAxis{sizes[1], strides[1], paddings[1], dilations[1]}};
}

Shape image_shape(std::string_view operation, int axes, const Tensor& x) {
  expect_floating(operation, x);
  Shape shape = x.shape();
  if (x.rank() != 2 + axes || shape.slice(2, x.rank()).product() == 0) {
    throw ShapeError("{}: {} is not [batch, channels, {}] with at least one position", operation,
                     shape, axes == 1 ? "length" : "height, width");
  }
  if (axes == 1) shape.insert(2, 1);
  return shape;
}

Shape with_axes(Shape image, int axes) {
  if (axes == 1) image.erase(2);
  return image;
}

Shape swept_shape(std::string_view operation, int axes, Shape image, const Window& window) {
  const Shape padded = padded_shape(image, window);
  if (padded[2] < window[0].span() || padded[3] < window[1].span()) {
    throw ShapeError("{}: a window that spans {} does not fit {}; pad more, or use a smaller one",
                     operation, Dims{window[0].span(), window[1].span()}.slice(2 - axes, 2),
                     with_axes(image, axes));
  }
  for (int axis = 0; axis < 2; ++axis) image[2 + axis] = stops(window[axis], image[2 + axis]);
  return image;
}

Tensor unfold(const Tensor& images, const Window& window, const Operand& padding) {
  const Shape shape = padded_shape(images.shape(), window);
  if (shape == images.shape()) return patches_of(images, window);
  const Tensor padded = full(shape, padding, images.options());
  without_padding(padded, window).copy_(images.detach());
  return patches_of(padded, window);
}

Tensor fold(const Tensor& patches, const Window& window, const Shape& shape) {
  const Tensor padded = zeros(padded_shape(shape, window), patches.options());
  const Tensor sums = patches_of(padded, window);
  // One element of the window at a time, since a single element never covers a pixel twice.
  for (int64_t row = 0; row < window[0].size; ++row) {
    for (int64_t column = 0; column < window[1].size; ++column) {
      sums.select(2, row).select(2, column) += patches.select(2, row).select(2, column);
    }
  }
  return without_padding(padded, window).contiguous();
}

}  // namespace troupe
