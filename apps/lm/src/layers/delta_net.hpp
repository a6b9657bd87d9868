#pragma once

#include "layers/activation.hpp"
#include "layers/decoder.hpp"
#include "troupe/tensor/nn.hpp"
#include "troupe/tensor/recurrence.hpp"

namespace troupe::lm {

/// Gated DeltaNet, in place of an `AttentionLayer`. While generating, a sequence has a state of
/// fixed size here, and no keys or values.
class DeltaNetLayer final : public DecoderLayer {
 public:
  DeltaNetLayer(const ModelConfig& config, Conventions conventions, const BlockSpec& block);

 protected:
  Tensor apply(const Tensor& x, const Layout& layout) override;

 private:
  /// From the convolution's result, and the projections for the strength and the time step.
  DeltaRuleInputs rule_inputs(const Tensor& filtered, const Tensor& strength,
                              const Tensor& step) const;
  /// Mixes each sequence's new tokens with what its earlier ones have left in the cache.
  Tensor continue_texts(const Tensors& projected, GenerationCache& cache) const;

  SublayerSpec spec_;
  DeltaNet net_;
  double dropout_;
  nn::Layer& norm_before_ = add_norm(spec_.norm_before, config.width);
  std::vector<Projection*> inputs_ = add_projections(spec_.inputs);
  nn::Layer& head_norm_ = add_module<nn::RmsNorm>(net_.norm, net_.value_width, config.norm_eps);
  Projection& output_ = add_projection(spec_.output);
  nn::Layer& norm_after_ = add_norm(spec_.norm_after, config.width);
  Activation activate_ = find_activation(config.activation);
  Tensor taps_, log_rate_, step_bias_;
};

}  // namespace troupe::lm
