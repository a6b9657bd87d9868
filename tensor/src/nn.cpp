#include "troupe/tensor/nn.hpp"

#include <cmath>

#include "troupe/tensor/ops.hpp"

namespace troupe::nn {

Linear::Linear(int64_t in, int64_t out, bool with_bias) {
  const double bound = in > 0 ? 1 / std::sqrt(static_cast<double>(in)) : 0;
  weight = add_parameter("weight", {out, in}, init::uniform(-bound, bound));
  if (with_bias) bias = add_parameter("bias", {out}, init::uniform(-bound, bound));
}

Tensor Linear::forward(const Tensor& x) { return linear(x, weight, bias); }

Embedding::Embedding(int64_t rows, int64_t width, Init init)
    : weight(add_parameter("weight", {rows, width}, std::move(init))) {}

Tensor Embedding::forward(const Tensor& ids) { return embedding(ids, weight); }

LayerNorm::LayerNorm(int64_t width, double eps)
    : weight(add_parameter("weight", {width}, init::constant(1))),
      bias(add_parameter("bias", {width}, init::constant(0))),
      eps_(eps) {}

Tensor LayerNorm::forward(const Tensor& x) { return layer_norm(x, weight, bias, eps_); }

RmsNorm::RmsNorm(int64_t width, double eps)
    : weight(add_parameter("weight", {width}, init::constant(1))), eps_(eps) {}

Tensor RmsNorm::forward(const Tensor& x) { return rms_norm(x, weight, eps_); }

Tensor Dropout::forward(const Tensor& x) { return dropout(x, p_, is_training()); }

Tensor Sequential::forward(const Tensor& x) {
  Tensor y = x;
  for (Layer* layer : layers_) y = layer->forward(y);
  return y;
}

}  // namespace troupe::nn
