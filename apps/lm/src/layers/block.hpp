#pragma once

// The two layers of a block. In a parallel block, the attention layer hands on its input and its
// own term side by side, as [batch, time, 2 * width].

#include "layers/activation.hpp"
#include "layers/decoder.hpp"
#include "layers/rotary.hpp"

namespace troupe::lm {

class AttentionLayer final : public DecoderLayer {
 public:
  AttentionLayer(const ModelConfig& config, Conventions conventions, const BlockSpec& block)
      : DecoderLayer(config, conventions),
        spec_(block.attention),
        parallel_(block.parallel),
        dropout_(block.dropout) {}

 protected:
  Tensor apply(const Tensor& x, const Layout& layout) override;

 private:
  /// The query, the key, the value and any gate, each [batch, time, heads, head width].
  Tensors project_heads(const Tensor& x);
  /// From those to [batch, time, heads * head width].
  Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value, const Layout& layout);

  AttentionSpec spec_;
  bool parallel_;
  double dropout_;
  nn::Layer& norm_before_ = add_norm(spec_.norm_before, config.width, NormUse::products);
  std::vector<Projection*> inputs_ = add_projections(spec_.inputs);
  nn::Layer& query_norm_ = add_norm(spec_.query_norm, spec_.head_width);
  nn::Layer& key_norm_ = add_norm(spec_.key_norm, spec_.head_width);
  nn::Layer& output_ = add_projection(spec_.output);
  nn::Layer& norm_after_ = add_norm(spec_.norm_after, config.width);
  std::optional<RotaryFrequencies> frequencies_{spec_.rotary};
};

class MlpLayer final : public DecoderLayer {
 public:
  MlpLayer(const ModelConfig& config, Conventions conventions, const BlockSpec& block)
      : DecoderLayer(config, conventions),
        spec_(block.mlp),
        parallel_(block.parallel),
        dropout_(block.dropout) {}

 protected:
  Tensor apply(const Tensor& x, const Layout& layout) override;

 private:
  /// What the layer adds to `x`.
  Tensor term(const Tensor& x);

  MlpSpec spec_;
  bool parallel_;
  double dropout_;
  nn::Layer& norm_before_ = add_norm(spec_.norm_before, config.width, NormUse::products);
  std::vector<Projection*> inputs_ = add_projections(spec_.inputs);
  nn::Layer& output_ = add_projection(spec_.output);
  nn::Layer& norm_after_ = add_norm(spec_.norm_after, config.width);
  Activation activate_ = find_activation(config.activation);
};

}  // namespace troupe::lm
