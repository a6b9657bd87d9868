#include "troupe/lm/gpt2.hpp"

#include <cmath>
#include <map>

#include "troupe/tensor/nn.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::lm {
namespace {

using Activation = Tensor (*)(const Tensor&);

Activation find_activation(const std::string& name) {
  static const std::map<std::string, Activation> known{
      {"gelu", gelu},           {"gelu_new", gelu_tanh},
      {"gelu_fast", gelu_tanh}, {"gelu_pytorch_tanh", gelu_tanh},
      {"relu", relu},           {"silu", silu},
      {"swish", silu},          {"tanh", tanh}};
  const auto found = known.find(name);
  if (found == known.end()) throw InputError("the activation '{}' is not supported", name);
  return found->second;
}

/// A linear layer whose weight is [in, out].
class Projection final : public nn::Layer {
 public:
  Projection(int64_t in, int64_t out, double deviation)
      : weight_(add_parameter("weight", {in, out}, nn::init::normal(deviation))),
        bias_(add_parameter("bias", {out}, nn::init::constant(0))) {}

  Tensor forward(const Tensor& x) override { return affine(x, weight_, bias_); }

 private:
  Tensor weight_;
  Tensor bias_;
};

class Part : public nn::Layer {
 public:
  explicit Part(Gpt2Config config) : config(std::move(config)) {}

 protected:
  nn::Layer& add_norm(const char* name) {
    return add_module<nn::LayerNorm>(name, config.width, config.norm_eps);
  }

  nn::Layer& add_expansion(const char* name, int64_t out) {
    return add_module<Projection>(name, config.width, out, config.init_deviation);
  }

  /// These add to the residual stream, and start smaller so that its variance does not grow with
  /// depth.
  nn::Layer& add_contraction(const char* name, int64_t in) {
    const double depth = 2 * static_cast<double>(config.layers);
    return add_module<Projection>(name, in, config.width, config.init_deviation / std::sqrt(depth));
  }

  Tensor add_table(const char* name, int64_t rows) {
    return add_parameter(name, {rows, config.width}, nn::init::normal(config.init_deviation));
  }

  Gpt2Config config;
};

class Embed final : public Part {
 public:
  using Part::Part;

  Tensor forward(const Tensor& ids) override {
    if (ids.rank() != 2 || ids.size(1) > config.positions) {
      throw ShapeError("the ids {} are not (batch, time) with at most {} positions", ids.shape(),
                       config.positions);
    }
    const Tensor x =
        embedding(ids, tokens_) + embedding(arange(ids.size(1), ids.device()), places_);
    return dropout(x, config.embedding_dropout, is_training());
  }

 private:
  Tensor tokens_ = add_table("wte.weight", config.vocabulary);
  Tensor places_ = add_table("wpe.weight", config.positions);
};

class Attend final : public Part {
 public:
  Attend(const Gpt2Config& config, int64_t block) : Part(config) {
    const int64_t head_width = config.width / config.heads;
    if (config.scale_by_head_width) scale_ /= std::sqrt(static_cast<double>(head_width));
    if (config.scale_by_depth) scale_ /= static_cast<double>(block + 1);
  }

  Tensor forward(const Tensor& x) override {
    // Three of [batch, time, heads, head width].
    const Tensors qkv =
        unbind(expand_(norm_(x)).view({x.size(0), x.size(1), 3, config.heads, -1}), 2);
    const Tensor mixed = attention(
        qkv[0].transpose(1, 2), qkv[1].transpose(1, 2), qkv[2].transpose(1, 2),
        {.causal = true, .dropout = is_training() ? config.attention_dropout : 0, .scale = scale_});
    const Tensor merged = mixed.transpose(1, 2).reshape(x.shape());
    return x + dropout(contract_(merged), config.residual_dropout, is_training());
  }

 private:
  nn::Layer& norm_ = add_norm("ln_1");
  nn::Layer& expand_ = add_expansion("attn.c_attn", 3 * config.width);
  nn::Layer& contract_ = add_contraction("attn.c_proj", config.width);
  double scale_ = 1;
};

class Mlp final : public Part {
 public:
  using Part::Part;

  Tensor forward(const Tensor& x) override {
    return x +
           dropout(contract_(activate_(expand_(norm_(x)))), config.residual_dropout, is_training());
  }

 private:
  nn::Layer& norm_ = add_norm("ln_2");
  nn::Layer& expand_ = add_expansion("mlp.c_fc", config.inner_width);
  nn::Layer& contract_ = add_contraction("mlp.c_proj", config.inner_width);
  Activation activate_ = find_activation(config.activation);
};

class Head final : public Part {
 public:
  using Part::Part;
  Tensor forward(const Tensor& x) override { return linear(norm_(x), tokens_); }

 private:
  nn::Layer& norm_ = add_norm("transformer.ln_f");
  Tensor tokens_ = add_table("lm_head.weight", config.vocabulary);
};

void describe(LayerSpec& layer, std::string prefix, int64_t multiplications_per_token) {
  layer.prefix = std::move(prefix);
  layer.cost = static_cast<double>(multiplications_per_token);
}

}  // namespace

void Gpt2Config::check() const {
  if (heads < 1 || width % heads != 0) {
    throw InputError("the width {} does not divide into {} heads", width, heads);
  }
  find_activation(activation);
}

Model make_gpt2(const Gpt2Config& config) {
  config.check();
  const int64_t width = config.width;
  // The batch is not known here. This charges attention for a usual length of sequence.
  const int64_t keys = std::min<int64_t>(config.positions, 256);

  Model model;
  describe(model.add<Embed>("embedding", config), "transformer", 16 * width);
  for (int64_t i = 0; i < config.layers; ++i) {
    const std::string block = fmt::format("transformer.h.{}", i);
    describe(model.add<Attend>(fmt::format("attention {}", i), config, i), block,
             (4 * width + 2 * keys) * width);
    describe(model.add<Mlp>(fmt::format("mlp {}", i), config), block,
             2 * config.inner_width * width);
  }
  describe(model.add<Head>("head", config), "", config.vocabulary * (width + 16));
  if (config.tied) model.ties.push_back({"transformer.wte.weight", "lm_head.weight"});
  return model;
}

void register_models() { register_model("gpt2", make_gpt2); }

}  // namespace troupe::lm
