#include "layers/projection.hpp"

#include <cmath>

#include "troupe/tensor/ops.hpp"

namespace troupe::lm {

Projection::Projection(const ModelConfig& config, const LinearSpec& spec, bool transposed)
    : transposed_(transposed), lora_(config.lora) {
  const auto& [name, in, out, biased, deviation_factor] = spec;
  weight_ = add_parameter("weight", transposed_ ? Shape{in, out} : Shape{out, in},
                          nn::init::normal(config.init_deviation * deviation_factor));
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
