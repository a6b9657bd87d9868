#include "troupe/lm/models.hpp"

namespace troupe::lm {

Model make_model(const ModelConfig& config) {
  return config.family == Family::gpt2 ? make_gpt2(config) : make_llama(config);
}

ModelSpec model_spec(const ModelConfig& config) {
  return {config.family == Family::gpt2 ? "gpt2" : "llama", config};
}

void register_models() {
  register_model("gpt2", make_gpt2);
  register_model("llama", make_llama);
}

}  // namespace troupe::lm
