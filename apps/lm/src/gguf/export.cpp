#include <algorithm>
#include <cmath>

#include "gguf/gguf_file.hpp"
#include "gguf/targets.hpp"
#include "gguf/tensors.hpp"
#include "gguf/vocabulary.hpp"
#include "layers/rotary.hpp"
#include "settings/family.hpp"
#include "troupe/lm/gguf.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::lm {
namespace {

/// Adds the keys that start with the architecture's name.
class Hyperparameters {
 public:
  Hyperparameters(GgufFile& file, const GgufTarget& target) : file_(&file), target_(&target) {}

  void add_sizes(const ModelConfig& config, const BlockSpec& block) const {
    set("vocab_size", config.vocabulary);
    set("embedding_length", config.width);
    set("block_count", config.layers);
    set("feed_forward_length", block.mlp.output.in);
    set("attention.head_count", block.attention.heads);
    set("attention.head_count_kv", block.attention.key_value_heads);
    set("attention.key_length", block.attention.head_width);
    set("attention.value_length", block.attention.head_width);
    set(target_->has_layer_norms ? "attention.layer_norm_epsilon"
                                 : "attention.layer_norm_rms_epsilon",
        config.norm_eps);
    if (target_->may_be_parallel) set("use_parallel_residual", block.parallel);
    if (!block.mlp.routing) return;
    set("expert_count", block.mlp.output.experts);
    set("expert_used_count", block.mlp.routing->chosen);
    set("expert_feed_forward_length", block.mlp.output.in);
  }

  /// A window that llama.cpp would ignore makes no difference to a text that fits in it.
  void add_context(const ModelConfig& config, const Architecture& model,
                   std::vector<std::string>& notes) const {
    int64_t context = config.positions;
    for (const BlockSpec& block : model.blocks) {
      const AttentionSpec& layer = block.attention;
      if (layer.window > 0 && target_->is_like_gemma) {
        set("attention.sliding_window", layer.window);
        set("attention.sliding_window_pattern", window_period(model));
        set("rope.freq_base_swa", layer.rotary.value().base);
        continue;
      }
      if (layer.window > 0) context = std::min(context, layer.window);
      if (layer.rotary) add_rotary(*layer.rotary);
    }
    set("context_length", context);
    if (context < config.positions) {
      notes.push_back(fmt::format(
          "llama.cpp ignores this model's sliding window, so the file's context is {} tokens",
          context));
    }
    if (file_->tensors.contains("rope_factors_long.weight")) {
      notes.emplace_back(
          "llama.cpp chooses LongRoPE's factors by its context size, and not by each text's "
          "length");
    }
  }

 private:
  void set(std::string_view key, GgufFile::Value value) const {
    file_->metadata[fmt::format("{}.{}", target_->name, key)] = std::move(value);
  }

  void set_factors(const std::string& name, const Tensor& factors) const {
    file_->tensors[name + ".weight"] = LazyTensor::of(factors.to(DType::f32));
  }

  void add_rotary(const Rotary& rotary) const {
    using enum Rotary::Scaling;
    set("rope.dimension_count", rotary.width);
    set("rope.freq_base", rotary.base);
    if (rotary.scaling == linear || rotary.scaling == yarn) {
      set("rope.scaling.type", std::string(rotary.scaling == linear ? "linear" : "yarn"));
      set("rope.scaling.factor", rotary.factor);
    }
    if (rotary.scaling == yarn || rotary.scaling == longrope) {
      // llama.cpp multiplies this by yarn's usual amplitude.
      const double usual =
          rotary.scaling == yarn ? 1 + 0.1 * std::log(std::max(rotary.factor, 1.0)) : 1;
      set("rope.scaling.attn_factor", rotary.amplitude / usual);
      set("rope.scaling.original_context_length", rotary.original_positions);
    }
    if (rotary.scaling == longrope) {
      set_factors("rope_factors_short", tensor(rotary.short_factors));
      set_factors("rope_factors_long", tensor(rotary.long_factors));
    } else if (rotary.scaling == llama3) {
      const auto frequencies = [](const Rotary& of) {
        return RotaryFrequencies(of).of({}, zeros({1, 1}));
      };
      set_factors("rope_freqs", frequencies({rotary.width, rotary.base}) / frequencies(rotary));
    }
  }

  GgufFile* file_;
  const GgufTarget* target_;
};

}  // namespace

std::vector<std::string> export_gguf(const ModelFolder& model, const std::filesystem::path& path,
                                     DType dtype) {
  // What llama.cpp shows as the file's type.
  const std::map<DType, int64_t> file_types{
      {DType::f32, 0}, {DType::f16, 1}, {DType::q8, 7}, {DType::bf16, 32}};
  if (!file_types.contains(dtype))
    throw InputError("cannot export a model as {}; use f32, bf16, f16 or q8", dtype);
  if (model.weights.empty()) throw InputError("cannot export a model that has no weights");
  const ModelFolder whole = model.config.lora.rank > 0 ? model.merged() : model;
  const Architecture layers = architecture_of(whole.config);
  const GgufTarget& target = find_gguf_target(whole.config, layers);

  GgufFile file{{{"general.architecture", std::string(target.name)},
                 {"general.file_type", file_types.at(dtype)},
                 {"general.quantization_version", int64_t{2}}},
                gguf_tensors(target, whole.config, layers, whole.weights, dtype)};
  std::vector<std::string> notes;
  const Hyperparameters keys(file, target);
  keys.add_sizes(whole.config, layers.blocks.front());
  keys.add_context(whole.config, layers, notes);
  add_gguf_vocabulary(file, model, notes);
  file.write(path);
  return notes;
}

}  // namespace troupe::lm
