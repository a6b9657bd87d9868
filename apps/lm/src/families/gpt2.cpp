#include <cmath>

#include "layers/activation.hpp"
#include "layers/decoder.hpp"
#include "troupe/lm/models.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::lm {
namespace {

Projection::Options expansion(const ModelConfig& config, int64_t out) {
  return {config.width, out, true, config.init_deviation};
}

/// The options of a projection that adds to the residual stream. Its weights start smaller, so that
/// the stream's variance does not grow with depth.
Projection::Options contraction(const ModelConfig& config, int64_t in) {
  return {in, config.width, true, config.init_deviation / std::sqrt(2 * config.layers)};
}

class Gpt2Embedding final : public DecoderLayer {
 public:
  using DecoderLayer::DecoderLayer;

 protected:
  Tensor apply(const Tensor& ids, const Layout& layout) override {
    check_ids(ids, layout);
    return dropout(tokens_.look_up(ids) + embedding(layout.positions(ids), places_),
                   config.embedding_dropout, is_training());
  }

 private:
  TokenTable& tokens_ = add_embedding("wte");
  Tensor places_ = add_parameter("wpe.weight", {config.positions, config.width},
                                 nn::init::normal(config.init_deviation));
};

class Gpt2Attention final : public SelfAttention {
 public:
  Gpt2Attention(const ModelConfig& config, int64_t block) : SelfAttention(config) {
    if (config.scale_by_head_width) scale_ /= std::sqrt(config.width / config.heads);
    if (config.scale_by_depth) scale_ /= static_cast<double>(block + 1);
  }

 protected:
  Tensor apply(const Tensor& x, const Layout& layout) override {
    const Tensors qkv =
        unbind(expand_(norm_(x)).view({x.size(0), x.size(1), 3, config.heads, -1}), 2);
    const Tensor mixed = attend(qkv[0], qkv[1], qkv[2], layout, scale_);
    return x + dropout(contract_(mixed), config.residual_dropout, is_training());
  }

 private:
  nn::Layer& norm_ = add_norm("ln_1");
  nn::Layer& expand_ = add_projection("attn.c_attn", expansion(config, 3 * config.width));
  nn::Layer& contract_ = add_projection("attn.c_proj", contraction(config, config.width));
  double scale_ = 1;
};

class Gpt2Mlp final : public DecoderLayer {
 public:
  using DecoderLayer::DecoderLayer;

 protected:
  Tensor apply(const Tensor& x, const Layout&) override {
    return x +
           dropout(contract_(activate_(expand_(norm_(x)))), config.residual_dropout, is_training());
  }

 private:
  nn::Layer& norm_ = add_norm("ln_2");
  nn::Layer& expand_ = add_projection("mlp.c_fc", expansion(config, config.inner_width));
  nn::Layer& contract_ = add_projection("mlp.c_proj", contraction(config, config.inner_width));
  Activation activate_ = find_activation(config.activation);
};

}  // namespace

Model make_gpt2(const ModelConfig& config) {
  config.check();
  Model model;
  describe(model.add<Gpt2Embedding>("embedding", config), config, "transformer", 16 * config.width);
  for (int64_t i = 0; i < config.layers; ++i) {
    const std::string block = fmt::format("transformer.h.{}", i);
    describe(model.add<Gpt2Attention>(fmt::format("attention {}", i), config, i), config, block,
             attention_products(config) + attention_overhead(config));
    describe(model.add<Gpt2Mlp>(fmt::format("mlp {}", i), config), config, block,
             mlp_products(config));
  }
  describe(model.add<Head>("head", config, "transformer.ln_f"), config, "", head_products(config));
  tie_tables(model, config);
  return model;
}

}  // namespace troupe::lm
