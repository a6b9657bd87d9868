#include "gguf/targets.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <string>
#include <tuple>

#include "troupe/tensor/error.hpp"

namespace troupe::lm {
namespace {

constexpr std::array gguf_targets{
    GgufTarget{.name = "llama",
               .has_biases = true,
               .pairs_neighbours = true,
               .own_scaling = Rotary::Scaling::llama3,
               .has_free_head_width = true},
    GgufTarget{.name = "smollm3", .pairs_neighbours = true, .unrotated_period = 4},
    GgufTarget{.name = "qwen2", .has_input_biases = true},
    GgufTarget{.name = "qwen3", .has_head_norms = true, .has_free_head_width = true},
    GgufTarget{.name = "qwen3moe",
               .has_head_norms = true,
               .has_experts = true,
               .has_free_head_width = true},
    GgufTarget{.name = "phi3", .has_joined_inputs = true, .own_scaling = Rotary::Scaling::longrope},
    GgufTarget{.name = "gemma3",
               .activation = "gelu",
               .has_head_norms = true,
               .is_like_gemma = true,
               .has_free_head_width = true},
    GgufTarget{.name = "gpt2",
               .activation = "gelu",
               .has_layer_norms = true,
               .has_learned_positions = true,
               .has_joined_inputs = true,
               .is_gated = false,
               .has_biases = true},
    GgufTarget{.name = "gptneox",
               .activation = "gelu",
               .has_layer_norms = true,
               .has_joined_inputs = true,
               .is_gated = false,
               .may_be_parallel = true,
               .needs_own_head = true,
               .has_biases = true},
};

/// The first part of a model that a target would compute differently.
class Mismatch {
 public:
  Mismatch(const GgufTarget& target, const ModelConfig& config, const Architecture& model)
      : target_(&target), model_(&model) {
    const std::string& activation = config.activation;
    expect(activation.starts_with(target.activation) ||
               (activation == "swish" && target.activation == "silu"),
           "activation");
    expect((model.conventions.norm == Conventions::Norm::layer) == target.has_layer_norms, "norms");
    expect(model.embedding.positions.empty() != target.has_learned_positions, "positions");
    expect(model.embedding.scale == (target.is_like_gemma ? std::sqrt(config.width) : 1),
           "embedding's scale");
    for (int64_t i = 0; i < std::ssize(model.blocks); ++i) {
      check_attention(model.blocks[i].attention);
      check_positions(model.blocks[i].attention, i);
      check_mlp(model.blocks[i]);
      expect(target.has_free_head_width || model.blocks[i].attention.output.in == config.width,
             "width of heads");
    }
  }

  std::string_view part;  ///< Empty if there is none.

 private:
  void expect(bool holds, std::string_view what) {
    if (!holds && part.empty()) part = what;
  }

  void check_sublayer(const SublayerSpec& layer, const SublayerSpec& first, size_t inputs,
                      bool may_bias_inputs) {
    expect(!layer.norm_before.empty() && layer.norm_after.empty() != target_->is_like_gemma,
           "norms");
    expect(layer.inputs.size() == inputs, "projections");
    expect(layer.output.in == first.output.in, "blocks of several sizes");
    expect(target_->has_biases || !layer.output.biased, "biases");
    expect(may_bias_inputs || std::ranges::none_of(layer.inputs, &LinearSpec::biased), "biases");
  }

  void check_attention(const AttentionSpec& layer) {
    expect(!layer.delta_net && !layer.gated, "linear or gated attention");
    const AttentionSpec& first = model_->blocks.front().attention;
    check_sublayer(layer, first, target_->has_joined_inputs ? 1 : 3,
                   target_->has_biases || target_->has_input_biases);
    expect(layer.heads == first.heads && layer.key_value_heads == first.key_value_heads,
           "blocks of several sizes");
    for (const std::string& norm : {layer.query_norm, layer.key_norm}) {
      expect(norm.empty() != target_->has_head_norms, "norms over the heads");
    }
    // The gain of a norm over the queries can make up for another scale.
    const double usual = 1 / std::sqrt(layer.head_width);
    expect(target_->has_head_norms || std::abs(layer.scale.value_or(usual) - usual) < 1e-9,
           "attention's scale");
  }

  void check_positions(const AttentionSpec& layer, int64_t block) {
    const auto ends = [&](int64_t period) { return period > 0 && (block + 1) % period == 0; };
    const bool rotates = !target_->has_learned_positions && !ends(target_->unrotated_period);
    expect(layer.rotary.has_value() == rotates, "blocks without rotary positions");
    if (const int64_t period = window_period(*model_); target_->is_like_gemma && period > 0) {
      expect(layer.window == (ends(period) ? 0 : model_->blocks.front().attention.window),
             "order of sliding windows");
      expect(period <= std::ssize(model_->blocks), "sliding window in every block");
    }
    if (!layer.rotary) return;
    using enum Rotary::Scaling;
    const Rotary& rotary = *layer.rotary;
    const bool has_factors = rotary.scaling == llama3 || rotary.scaling == longrope;
    const bool is_usual_yarn =
        rotary.low_turns == 1 && rotary.high_turns == 32 && rotary.whole_bounds;
    expect((!has_factors || rotary.scaling == target_->own_scaling) &&
               (rotary.scaling != yarn || is_usual_yarn),
           "rotary scaling");
    expect(!target_->pairs_neighbours || rotary.width == layer.head_width,
           "partial rotary positions");
    const auto kind = [](const Rotary& x) {
      return std::tie(x.width, x.base, x.scaling, x.factor);
    };
    const std::optional<Rotary>& first = model_->blocks.front().attention.rotary;
    expect(target_->is_like_gemma || (first && kind(*first) == kind(rotary)),
           "blocks with rotary positions of their own");
  }

  void check_mlp(const BlockSpec& block) {
    const MlpSpec& layer = block.mlp;
    expect(layer.routing.has_value() == target_->has_experts, "mix of dense blocks and experts");
    expect(!layer.routing || layer.routing->normalized, "experts whose shares are not normalized");
    expect(layer.gated == target_->is_gated, "MLP");
    expect(block.parallel == (target_->may_be_parallel && model_->blocks.front().parallel),
           "parallel blocks");
    const bool is_joined = target_->has_joined_inputs || target_->has_experts;
    check_sublayer(layer, model_->blocks.front().mlp, is_joined ? 1 : 2, target_->has_biases);
  }

  const GgufTarget* target_;
  const Architecture* model_;
};

}  // namespace

const GgufTarget& find_gguf_target(const ModelConfig& config, const Architecture& model) {
  std::string family = config.family.substr(0, config.family.rfind("_text"));
  std::erase(family, '_');
  const auto* named = std::ranges::find(gguf_targets, family, &GgufTarget::name);
  const GgufTarget& nearest = named != gguf_targets.end() ? *named : gguf_targets.front();
  const Mismatch mismatch(nearest, config, model);
  if (mismatch.part.empty()) return nearest;
  for (const GgufTarget& target : gguf_targets) {
    if (Mismatch(target, config, model).part.empty()) return target;
  }
  throw InputError(
      "cannot export this {} model: none of llama.cpp's architectures that Troupe writes has its "
      "{}",
      config.family, mismatch.part);
}

int64_t window_period(const Architecture& model) {
  const auto is_whole = [](const BlockSpec& block) { return block.attention.window == 0; };
  if (std::ranges::all_of(model.blocks, is_whole)) return 0;
  return std::ranges::find_if(model.blocks, is_whole) - model.blocks.begin() + 1;
}

}  // namespace troupe::lm
