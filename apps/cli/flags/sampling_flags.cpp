#include "flags/sampling_flags.hpp"

namespace troupe::cli {

void SamplingFlags::add_to(Command& command, std::string_view usual_tokens) {
  command.option(
      "--max-tokens", max_tokens, {0, 1e9},
      fmt::format("End here, if not at EOS (default: the model's, or {})", usual_tokens));
  command.option("--temperature", temperature, {},
                 "0 takes the likeliest token (default: the model's, or 0.8)");
  command.option("--top-k", top_k, {}, "Draw among this many tokens; 0 for all");
  command.option("--top-p", top_p, {0, 1}, "Draw among the tokens with this probability");
  command.option("--min-p", min_p, {0, 1}, "Leave out tokens under this share of the likeliest");
  command.option("--repetition-penalty", repetition_penalty, {1e-6, 1e6},
                 "Above 1, disfavours the tokens of the text so far");
  command.option("--seed", seed, {}, "For the draws");
}

lm::Request SamplingFlags::request(lm::Ids prompt, const lm::GenerationConfig& model,
                                   int64_t usual_tokens) const {
  if (model.max_length > std::ssize(prompt)) usual_tokens = *model.max_length - std::ssize(prompt);
  const int64_t tokens = max_tokens.value_or(model.max_new_tokens.value_or(usual_tokens));
  lm::Sampling chosen{.seed = static_cast<uint64_t>(seed.value_or(0))};

  // A model that says how to draw gets the defaults of `transformers` for what it leaves out.
  const bool model_chooses =
      model.do_sample || model.temperature || model.top_k || model.top_p || model.min_p;
  if (model_chooses) {
    const bool draws = model.do_sample.value_or(false) || top_k || top_p || min_p;
    chosen.temperature = draws ? model.temperature.value_or(1) : 0;
    chosen.top_k = model.top_k.value_or(50);
  }
  chosen.temperature = temperature.value_or(chosen.temperature);
  chosen.top_k = top_k.value_or(chosen.top_k);
  chosen.top_p = top_p.value_or(model.top_p.value_or(1));
  chosen.min_p = min_p.value_or(model.min_p.value_or(0));
  chosen.repetition_penalty = repetition_penalty.value_or(model.repetition_penalty.value_or(1));
  return {std::move(prompt), tokens, chosen};
}

}  // namespace troupe::cli
