#include "layers/projection.hpp"

#include <cmath>

#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/optim.hpp"
#include "troupe/tensor/shared_input.hpp"

namespace troupe::lm {

Projection::Projection(const ModelConfig& config, const LinearSpec& spec, bool transposed)
    : transposed_(transposed), scale_(spec.adapter.scale), dropout_(config.lora.dropout) {
  const int64_t out = spec.experts * spec.out;
  weight_ = add_parameter("weight", transposed_ ? Shape{spec.in, out} : Shape{out, spec.in},
                          nn::init::normal(config.init_deviation * spec.deviation_factor));
  optim::set_muon_matrices(weight_, spec.experts);
  if (spec.biased) bias_ = add_parameter("bias", {out}, nn::init::constant(0));
  const int64_t rank = spec.adapter.rank;
  if (rank == 0) return;
  // As in PEFT. With B at zero, the adapted model starts out as its base.
  const double bound = 1 / std::sqrt(spec.in);
  down_ = add_parameter(std::string(lora_a), {spec.experts * rank, spec.in},
                        nn::init::uniform(-bound, bound));
  up_ = add_parameter(std::string(lora_b), {out, rank}, nn::init::constant(0));
  for (const Tensor& factor : {down_, up_}) optim::set_muon_matrices(factor, spec.experts);
}

Tensor Projection::forward(const Tensor& x) {
  const Tensor shared = shared_input(x);
  Tensor y = transposed_ ? affine(shared, weight_, bias_) : linear(shared, weight_, bias_);
  if (!down_.defined()) return y;
  return add_linear(y, linear(dropout(shared, dropout_, is_training()), down_) * scale_, up_);
}

// PEFT has no dropout for the adapters of experts.
Tensor Projection::by_expert(const Tensor& rows, const Groups& experts) const {
  Tensor y = grouped_linear(rows, weight_, experts);
  if (!down_.defined()) return y;
  return grouped_linear(grouped_linear(rows, down_, experts) * scale_, up_, experts, y);
}

}  // namespace troupe::lm
