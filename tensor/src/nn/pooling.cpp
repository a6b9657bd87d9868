#include <limits>

#include "nn/window.hpp"
#include "ops/operand_types.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe {
namespace {

using autograd::Gradients;
using autograd::Needs;
using autograd::record;

/// Checked arguments.
struct Pooling {
  Pooling(std::string_view name, int axes, const Tensor& x, const Extent& size,
          const PoolOptions& options)
      : images(image_shape(name, axes, x)),
        window(make_window(name, axes, size, options.stride.values.empty() ? size : options.stride,
                           options.padding)),
        result(with_axes(swept_shape(name, axes, images, window), axes)) {
    for (const WindowAxis& along : window) {
      if (2 * along.padding > along.size) {
        throw ShapeError("{}: the padding is {}, but a window of {} allows at most {}", name,
                         along.padding, along.size, along.size / 2);
      }
    }
  }

  Shape images;
  Window window;
  Shape result;
};

/// The row-major index of the pixel under each element of the window, at each output position:
/// [window elements, positions]. Padding is mapped to a real pixel of the same window. Padding wins
/// the maximum only if all of the window's pixels are -infinity.
Tensor covered_pixels(const Pooling& pooling, Device device) {
  const int64_t height = pooling.images[2];
  const int64_t width = pooling.images[3];
  const Tensor pixels = arange(height * width, device).view({1, 1, height, width});
  const Tensor covered = unfold(pixels, pooling.window, -1).flatten(4).flatten(0, 3);
  return where(covered < 0, max(covered, 0, true), covered);
}

Tensor max_pool_fused(std::string_view name, ImageKernels& kernels, const Tensor& x,
                      const Pooling& pooling) {
  const Tensor out = empty(pooling.result, x.options());
  const Tensor pixels = empty(pooling.result, {DType::i64, x.device()});
  const Shape stops{x.size(0), x.size(1), out.flatten(2).size(2) / out.size(-1), out.size(-1)};
  kernels.max_pool(x.detach().contiguous().view(pooling.images), pooling.window, out.view(stops),
                   pixels.view(stops));
  return record(name, {x}, out,
                [shape = x.shape(), pixels = autograd::Saved(pixels.flatten(2))](
                    const Tensor& grad, Needs) -> Gradients {
                  const Tensor sums = zeros(shape, grad.options());
                  backend(grad.device()).scatter_add(sums.flatten(2), 2, *pixels, grad.flatten(2));
                  return {sums};
                });
}

// The fallback gathers the maxima by their positions, which gives the gradient too, and saves only
// those positions for backward.
Tensor max_pool(std::string_view name, int axes, const Tensor& x, const Extent& size,
                const PoolOptions& options) {
  constexpr double lowest = -std::numeric_limits<double>::infinity();
  const Pooling pooling(name, axes, x, size, options);
  if (ImageKernels* kernels = backend(x.device()).image_kernels(x.dtype())) {
    return max_pool_fused(name, *kernels, x, pooling);
  }
  const Tensor patches = unfold(x.detach().view(pooling.images), pooling.window, lowest);
  const Tensor places =
      argmax(patches, {2, 3}).flatten(2).unsqueeze(2);  // [batch, channels, 1, stops]
  const Tensor covered = covered_pixels(pooling, x.device()).expand({x.size(0), x.size(1), -1, -1});
  return gather(x.flatten(2), 2, gather(covered, 2, places).squeeze(2)).view(pooling.result);
}

Tensor avg_pool(std::string_view name, int axes, const Tensor& x, const Extent& size,
                const PoolOptions& options) {
  const Pooling pooling(name, axes, x, size, options);
  const Tensor patches = unfold(x.detach().view(pooling.images), pooling.window, 0);
  const auto backward = [pooling, shape = x.shape(), each = patches.shape()](const Tensor& grad,
                                                                             Needs) -> Gradients {
    const Tensor share = grad.to(compute_type(grad.dtype())) / (each[2] * each[3]);
    const Tensor shares = share.view({each[0], each[1], 1, 1, each[4], each[5]}).expand(each);
    return {fold(shares, pooling.window, pooling.images).view(shape)};
  };
  return record(name, {x}, mean(patches, {2, 3}).view(pooling.result), backward);
}

}  // namespace

Tensor max_pool1d(const Tensor& x, const Extent& size, const PoolOptions& options) {
  return max_pool("max_pool1d", 1, x, size, options);
}

Tensor max_pool2d(const Tensor& x, const Extent& size, const PoolOptions& options) {
  return max_pool("max_pool2d", 2, x, size, options);
}

Tensor avg_pool1d(const Tensor& x, const Extent& size, const PoolOptions& options) {
  return avg_pool("avg_pool1d", 1, x, size, options);
}

Tensor avg_pool2d(const Tensor& x, const Extent& size, const PoolOptions& options) {
  return avg_pool("avg_pool2d", 2, x, size, options);
}

}  // namespace troupe
