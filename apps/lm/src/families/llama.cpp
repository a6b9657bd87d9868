#include <numbers>

#include "layers/activation.hpp"
#include "layers/decoder.hpp"
#include "troupe/lm/models.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/transformer.hpp"

namespace troupe::lm {
namespace {

/// The rotary frequencies, [head width / 2], in radians per position. An error in a frequency grows
/// with the position, so they are rounded where `transformers` rounds them.
Tensor frequencies(const Rotary& rotary, int64_t head_width, Device device) {
  const Tensor exponents = arange(0, head_width, 2, device).to(DType::f32) / head_width;
  Tensor plain = 1 / pow(rotary.base, exponents.to(DType::f64)).to(DType::f32);
  if (rotary.scaling == Rotary::Scaling::none) return plain;
  if (rotary.scaling == Rotary::Scaling::linear) return plain / rotary.factor;
  const Tensor turns = rotary.original_positions / (2 * std::numbers::pi / plain);
  const Tensor kept =
      clamp((turns - rotary.low_turns) / (rotary.high_turns - rotary.low_turns), 0, 1);
  return (1 - kept) * plain / rotary.factor + kept * plain;
}

class LlamaEmbedding final : public DecoderLayer {
 public:
  using DecoderLayer::DecoderLayer;

 protected:
  Tensor apply(const Tensor& ids, const Layout& layout) override {
    check_ids(ids, layout);
    Tensor x = tokens_.look_up(ids);
    if (config.padding_id < 0 || !x.requires_grad()) return x;
    // As in `transformers`, looking up the padding token gives its row no gradient.
    return where(ids.unsqueeze(-1) == config.padding_id, x.detach(), x);
  }

 private:
  TokenTable& tokens_ = add_embedding("embed_tokens");
};

class LlamaAttention final : public SelfAttention {
 public:
  using SelfAttention::SelfAttention;

 protected:
  Tensor apply(const Tensor& x, const Layout& layout) override {
    const Tensor normed = norm_(x);
    const auto heads = [&](nn::Layer& projection) {
      return projection(normed).view({x.size(0), x.size(1), -1, config.head_width});
    };
    const Tensor angles = layout.positions(x).view({-1, 1}) *
                          frequencies(config.rotary, config.head_width, x.device());
    const Tensor cosines = cos(angles);
    const Tensor sines = sin(angles);
    const Tensor query = rotate_pairs(heads(query_), cosines, sines);
    const Tensor key = rotate_pairs(heads(key_), cosines, sines);
    return x + out_(attend(query, key, heads(value_), layout));
  }

 private:
  nn::Layer& add_heads(const char* name, int64_t count) {
    const bool biased = config.attention_bias || config.family == Family::qwen2;
    return add_projection(name,
                          {config.width, count * config.head_width, biased, config.init_deviation});
  }

  nn::Layer& norm_ = add_norm("input_layernorm");
  nn::Layer& query_ = add_heads("self_attn.q_proj", config.heads);
  nn::Layer& key_ = add_heads("self_attn.k_proj", config.key_value_heads);
  nn::Layer& value_ = add_heads("self_attn.v_proj", config.key_value_heads);
  nn::Layer& out_ =
      add_projection("self_attn.o_proj", {config.heads * config.head_width, config.width,
                                          config.attention_bias, config.init_deviation});
};

class LlamaMlp final : public DecoderLayer {
 public:
  using DecoderLayer::DecoderLayer;

 protected:
  Tensor apply(const Tensor& x, const Layout&) override {
    const Tensor normed = norm_(x);
    const Tensor gate = gate_(normed);
    const Tensor up = up_(normed);
    return x + down_(activate_ == Activation{silu} ? swiglu(gate, up) : activate_(gate) * up);
  }

 private:
  nn::Layer& add(const char* name, int64_t in, int64_t out) {
    return add_projection(name, {in, out, config.mlp_bias, config.init_deviation});
  }

  nn::Layer& norm_ = add_norm("post_attention_layernorm");
  nn::Layer& gate_ = add("mlp.gate_proj", config.width, config.inner_width);
  nn::Layer& up_ = add("mlp.up_proj", config.width, config.inner_width);
  nn::Layer& down_ = add("mlp.down_proj", config.inner_width, config.width);
  Activation activate_ = find_activation(config.activation);
};

}  // namespace

Model make_llama(const ModelConfig& config) {
  config.check();
  Model model;
  describe(model.add<LlamaEmbedding>("embedding", config), config, "model", 16 * config.width);
  for (int64_t i = 0; i < config.layers; ++i) {
    const std::string block = fmt::format("model.layers.{}", i);
    describe(model.add<LlamaAttention>(fmt::format("attention {}", i), config), config, block,
             attention_products(config) + attention_overhead(config));
    describe(model.add<LlamaMlp>(fmt::format("mlp {}", i), config), config, block,
             mlp_products(config));
  }
  describe(model.add<Head>("head", config, "model.norm"), config, "", head_products(config));
  tie_tables(model, config);
  return model;
}

}  // namespace troupe::lm
