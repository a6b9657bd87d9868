#include "troupe/tensor/nn.hpp"

#include <cmath>

#include "nn/window.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/optim.hpp"

namespace troupe::nn {
namespace {

Init uniform_for(int64_t fan_in) {
  const double bound = fan_in > 0 ? 1 / std::sqrt(static_cast<double>(fan_in)) : 0;
  return init::uniform(-bound, bound);
}

}  // namespace

Linear::Linear(int64_t in, int64_t out, bool with_bias) {
  weight = add_parameter("weight", {out, in}, uniform_for(in));
  if (with_bias) bias = add_parameter("bias", {out}, uniform_for(in));
}

Tensor Linear::forward(const Tensor& x) { return linear(x, weight, bias); }

Embedding::Embedding(int64_t rows, int64_t width, Init init)
    : weight(add_parameter("weight", {rows, width}, std::move(init))) {
  optim::exclude_from_muon(weight);
}

Tensor Embedding::forward(const Tensor& ids) { return embedding(ids, weight); }

LayerNorm::LayerNorm(int64_t width, double eps, NormUse use)
    : weight(add_parameter("weight", {width}, init::constant(1))),
      bias(add_parameter("bias", {width}, init::constant(0))),
      eps_(eps),
      use_(use) {}

Tensor LayerNorm::forward(const Tensor& x) { return layer_norm(x, weight, bias, eps_, use_); }

RmsNorm::RmsNorm(int64_t width, double eps, NormUse use)
    : weight(add_parameter("weight", {width}, init::constant(1))), eps_(eps), use_(use) {}

Tensor RmsNorm::forward(const Tensor& x) { return rms_norm(x, weight, eps_, use_); }

GroupNorm::GroupNorm(int64_t groups, int64_t channels, double eps, bool affine)
    : groups_(groups), eps_(eps) {
  if (groups < 1 || channels % groups != 0) {
    throw ShapeError("GroupNorm: {} groups cannot share {} channels; use a count that divides them",
                     groups, channels);
  }
  if (!affine) return;
  weight = add_parameter("weight", {channels}, init::constant(1));
  bias = add_parameter("bias", {channels}, init::constant(0));
}

Tensor GroupNorm::forward(const Tensor& x) { return group_norm(x, groups_, weight, bias, eps_); }

template <int Axes, bool Transposed>
Conv<Axes, Transposed>::Conv(int64_t in, int64_t out, const Extent& size,
                             const ConvOptions& options, bool with_bias)
    : options_(options) {
  const int64_t groups = options.groups;
  if (groups < 1 || in % groups != 0 || out % groups != 0) {
    throw ShapeError("Conv: {} groups do not divide both {} and {} channels", groups, in, out);
  }
  const auto [height, width] = per_axis("Conv", "window size", Axes, size, 1);
  const Shape shape{Transposed ? in : out, (Transposed ? out : in) / groups, height, width};
  const Init start = uniform_for(shape.slice(1, 4).product());
  weight = add_parameter("weight", with_axes(shape, Axes), start);
  if (with_bias) bias = add_parameter("bias", {out}, start);
}

template <int Axes, bool Transposed>
Tensor Conv<Axes, Transposed>::forward(const Tensor& x) {
  constexpr auto plain = Axes == 1 ? conv1d : conv2d;
  constexpr auto transposed = Axes == 1 ? conv_transpose1d : conv_transpose2d;
  return (Transposed ? transposed : plain)(x, weight, bias, options_);
}

template class Conv<1, false>;
template class Conv<2, false>;
template class Conv<1, true>;
template class Conv<2, true>;

Tensor Upsample::forward(const Tensor& x) {
  const Shape image = image_shape("Upsample", 2, x);
  const auto [down, across] = per_axis("Upsample", "scale", 2, scale_, 1);
  return upsample(x, {image[2] * down, image[3] * across}, mode_);
}

Tensor Dropout::forward(const Tensor& x) { return dropout(x, p_, is_training()); }

Tensor Sequential::forward(const Tensor& x) {
  note_read();
  Tensor y = x;
  for (Layer* layer : layers_) y = layer->forward(y);
  return y;
}

}  // namespace troupe::nn
