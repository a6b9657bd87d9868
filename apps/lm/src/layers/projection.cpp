#include "layers/projection.hpp"

#include <cmath>

#include "troupe/tensor/ops.hpp"

namespace troupe::lm {

Projection::Projection(const ModelConfig& config, std::string_view name, const Options& options)
    : transposed_(config.family == Family::gpt2), lora_(config.lora) {
  const auto [in, out, biased, deviation] = options;
  weight_ = add_parameter("weight", transposed_ ? Shape{in, out} : Shape{out, in},
                          nn::init::normal(deviation));
  if (biased) bias_ = add_parameter("bias", {out}, nn::init::constant(0));
  if (!lora_.adapts(name)) return;
  // As in PEFT. With B at zero, the adapted model starts out as its base.
  const double bound = 1 / std::sqrt(in);
  down_ = add_parameter(std::string(lora_a), {lora_.rank, in}, nn::init::uniform(-bound, bound));
  up_ = add_parameter(std::string(lora_b), {out, lora_.rank}, nn::init::constant(0));
}

Tensor Projection::forward(const Tensor& x) {
  Tensor y = transposed_ ? affine(x, weight_, bias_) : linear(x, weight_, bias_);
  if (!down_.defined()) return y;
  return add_linear(y, linear(dropout(x, lora_.dropout, is_training()), down_) * lora_.scale(),
                    up_);
}

}  // namespace troupe::lm
