#include "troupe/lm/generation_config.hpp"

#include "text/json.hpp"

namespace troupe::lm {
namespace {

template <class T>
std::optional<T> if_given(const Json& settings, std::string_view key, Limits limits = {}) {
  if (member(settings, key).is_null()) return {};
  return required<T>(settings, key, limits);
}

std::vector<std::string> unsupported_in(const Json& settings) {
  // Each with the value that switches it off, as null does.
  static const Json known = Json::parse(R"({
    "num_beams": 1, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "penalty_alpha": 0,
    "no_repeat_ngram_size": 0, "min_length": 0, "min_new_tokens": 0, "guidance_scale": 1,
    "bad_words_ids": [], "suppress_tokens": [], "begin_suppress_tokens": [], "sequence_bias": [],
    "stop_strings": [], "forced_bos_token_id": null, "forced_eos_token_id": null,
    "max_time": null, "top_h": null, "exponential_decay_length_penalty": null, "dola_layers": null,
    "watermarking_config": null, "token_healing": false, "num_return_sequences": 1})");
  std::vector<std::string> names;
  for (const auto& [name, off] : known.items()) {
    const Json& value = member(settings, name);
    if (!value.is_null() && value != off) names.push_back(name);
  }
  return names;
}

}  // namespace

GenerationConfig GenerationConfig::read(const std::filesystem::path& file) {
  const Json settings = read_object(file, 16 << 20);
  return within(file.native(), [&] {
    return GenerationConfig{
        .do_sample = if_given<bool>(settings, "do_sample"),
        .temperature = if_given<double>(settings, "temperature", {0, 1e9}),
        .top_p = if_given<double>(settings, "top_p", {0, 1}),
        .min_p = if_given<double>(settings, "min_p", {0, 1}),
        .repetition_penalty = if_given<double>(settings, "repetition_penalty", {1e-6, 1e6}),
        .top_k = if_given<int64_t>(settings, "top_k", {-1, 1e9}),  // vLLM spells "all" as -1.
        .max_new_tokens = if_given<int64_t>(settings, "max_new_tokens", {0, 1e15}),
        .max_length = if_given<int64_t>(settings, "max_length", {0, 1e15}),
        .unsupported = unsupported_in(settings)};
  });
}

}  // namespace troupe::lm
