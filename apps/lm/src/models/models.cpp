#include "troupe/lm/models.hpp"

#include "models/decoder.hpp"
#include "troupe/pipeline/plan.hpp"

namespace troupe::lm {

Model make_model(const ModelConfig& config) {
  return config.family == Family::gpt2 ? make_gpt2(config) : make_llama(config);
}

ModelSpec model_spec(const ModelConfig& config) {
  return {config.family == Family::gpt2 ? "gpt2" : "llama", config};
}

std::vector<Cost> training_costs(const ModelConfig& config, int64_t sequences, int64_t length) {
  Model model = make_model(config);
  const int64_t more = attention_overhead(config, length) - attention_overhead(config);
  for (int64_t block = 0; block < config.layers; ++block) {
    std::optional<double>& cost = model.layers[1 + 2 * block].cost;
    cost = cost.value_or(0) + static_cast<double>(more);
  }
  return estimated_costs(model, sequences * length);
}

void register_models() {
  register_model("gpt2", make_gpt2);
  register_model("llama", make_llama);
}

}  // namespace troupe::lm
