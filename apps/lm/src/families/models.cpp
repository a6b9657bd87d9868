#include "troupe/lm/models.hpp"

#include "troupe/lm/packed_batch.hpp"
#include "troupe/pipeline/loss.hpp"

namespace troupe::lm {
namespace {

constexpr auto model_with_rows = "language model with trained rows";

struct ConfigWithRows {
  ModelConfig config;
  std::vector<int64_t> embedding_tokens, head_tokens;

  TROUPE_FIELDS(config, embedding_tokens, head_tokens)
};

Model make_with_rows(const ConfigWithRows& settings) {
  ModelConfig config = settings.config;
  config.lora.embedding_tokens = settings.embedding_tokens;
  config.lora.head_tokens = settings.head_tokens;
  return make_model(config);
}

}  // namespace

Model make_model(const ModelConfig& config) {
  return config.family == Family::gpt2 ? make_gpt2(config) : make_llama(config);
}

ModelSpec model_spec(const ModelConfig& config) {
  if (const Lora& lora = config.lora; !lora.embedding_tokens.empty() || !lora.head_tokens.empty()) {
    return {model_with_rows, ConfigWithRows{config, lora.embedding_tokens, lora.head_tokens}};
  }
  return {config.family == Family::gpt2 ? "gpt2" : "llama", config};
}

void register_models() {
  register_model("gpt2", make_gpt2);
  register_model("llama", make_llama);
  register_model(model_with_rows, make_with_rows);
  register_loss(packed_loss, [](const Batch& head, const Batch&) {
    return Loss{head[0].tensor(), head[1].integer()};
  });
}

}  // namespace troupe::lm
