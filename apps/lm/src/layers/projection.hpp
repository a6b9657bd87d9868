#pragma once

#include "layers/architecture.hpp"
#include "troupe/lm/config.hpp"
#include "troupe/tensor/module.hpp"

namespace troupe::lm {

/// A linear layer that LoRA may adapt.
class Projection final : public nn::Layer {
 public:
  /// `transposed` is as in `Conventions`.
  Projection(const ModelConfig& config, const LinearSpec& spec, bool transposed);

  Tensor forward(const Tensor& x) override;

 private:
  bool transposed_;
  Lora lora_;
  Tensor weight_;
  Tensor bias_;
  Tensor down_;  // [rank, in]
  Tensor up_;    // [out, rank]
};

}  // namespace troupe::lm
