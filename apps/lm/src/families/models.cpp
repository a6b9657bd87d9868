#include "troupe/lm/models.hpp"

#include "troupe/lm/packed_batch.hpp"
#include "troupe/pipeline/loss.hpp"

namespace troupe::lm {
namespace {

struct ConfigWithRows {
  ModelConfig config;
  std::vector<int64_t> embedding_tokens, head_tokens;

  TROUPE_FIELDS(config, embedding_tokens, head_tokens)
};

template <Quantization Blocks>
Model make_with_rows(const ConfigWithRows& settings) {
  ModelConfig config = settings.config;
  config.lora.embedding_tokens = settings.embedding_tokens;
  config.lora.head_tokens = settings.head_tokens;
  config.quantization = Blocks;
  return make_model(config);
}

/// A checkpoint records this name, so a run cannot be resumed with other blocks.
std::string name_with(Quantization quantization) {
  if (quantization == Quantization::none) return "language model with trained rows";
  return fmt::format("language model in {}", to_string(quantization));
}

}  // namespace

Model make_model(const ModelConfig& config) {
  return config.family == Family::gpt2 ? make_gpt2(config) : make_llama(config);
}

ModelSpec model_spec(const ModelConfig& config) {
  const Lora& lora = config.lora;
  if (config.quantization != Quantization::none || !lora.embedding_tokens.empty() ||
      !lora.head_tokens.empty()) {
    return {name_with(config.quantization),
            ConfigWithRows{config, lora.embedding_tokens, lora.head_tokens}};
  }
  return {config.family == Family::gpt2 ? "gpt2" : "llama", config};
}

void register_models() {
  register_model("gpt2", make_gpt2);
  register_model("llama", make_llama);
  using enum Quantization;
  register_model(name_with(none), make_with_rows<none>);
  register_model(name_with(int8), make_with_rows<int8>);
  register_model(name_with(int4), make_with_rows<int4>);
  register_loss(packed_loss, [](const Batch& head, const Batch&) {
    return Loss{head[0].tensor(), head[1].integer()};
  });
}

}  // namespace troupe::lm
