#pragma once

#include <cstdint>
#include <optional>

#include "troupe/actors/program.hpp"
#include "troupe/lm/generation_config.hpp"
#include "troupe/lm/generator.hpp"

namespace troupe::cli {

/// How tokens are drawn. What the flags leave open comes from the model's generation_config.json.
struct SamplingFlags {
  std::optional<int64_t> max_tokens, top_k;
  std::optional<double> temperature, top_p, min_p, repetition_penalty;
  std::optional<int64_t> seed;

  /// `usual_tokens` is the default of --max-tokens, in words.
  void add_to(Command& command, std::string_view usual_tokens);
  /// `usual_tokens` is the limit if neither the flags nor the model have one.
  lm::Request request(lm::Ids prompt, const lm::GenerationConfig& model,
                      int64_t usual_tokens) const;
};

}  // namespace troupe::cli
