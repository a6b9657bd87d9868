#pragma once

#include "troupe/lm/architecture.hpp"
#include "troupe/lm/config.hpp"
#include "troupe/tensor/groups.hpp"
#include "troupe/tensor/module.hpp"

namespace troupe::lm {

/// A linear layer that LoRA may adapt, or one such for each expert.
class Projection final : public nn::Layer {
 public:
  /// `transposed` is as in `Conventions`.
  Projection(const ModelConfig& config, const LinearSpec& spec, bool transposed);

  Tensor forward(const Tensor& x) override;
  /// For `rows` that are sorted by their experts.
  Tensor by_expert(const Tensor& rows, const Groups& experts) const;

 private:
  bool transposed_;
  double scale_, dropout_;
  Tensor weight_;
  Tensor bias_;
  Tensor down_;  // [experts * rank, in]
  Tensor up_;    // [experts * out, rank]
};

}  // namespace troupe::lm
