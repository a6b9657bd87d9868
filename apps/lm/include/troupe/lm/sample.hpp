#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "troupe/lm/generation_config.hpp"
#include "troupe/pipeline/pipe.hpp"

namespace troupe::lm {

struct SampleOptions {
  int64_t tokens = 0;        ///< The most tokens to draw.
  int64_t context = 0;       ///< How many of the latest tokens the model sees; 0 for all.
  double temperature = 0.8;  ///< 0 takes the likeliest token.
  uint64_t seed = 0;
  int64_t top_k = 0;  ///< Draws among that many of the likeliest tokens; 0 for all.
  /// Of those, keeps the fewest likeliest tokens that have this share of their probability.
  double top_p = 1;
  /// Of those, keeps the tokens that are at least this likely, relative to the likeliest.
  double min_p = 0;
  /// Before each draw, `sample` divides the positive logits of the tokens so far by this penalty,
  /// and multiplies their negative logits by it.
  double repetition_penalty = 1;
  /// Drawing ends at the first of these tokens, which is then the last id of the result.
  std::vector<int64_t> stops;
  /// Makes the stages keep a key-value cache, which the models of `models.hpp` support.
  bool cache = false;
  /// `ModelConfig::short_context`. The cache is filled anew when the text grows past it.
  int64_t short_context = 0;
  /// Called with each id as it is drawn, on the caller's thread.
  std::function<void(int64_t id)> on_token;
};

/// The ids that a language model draws after `prompt`. Throws an `InputError` if the prompt is
/// empty, and whatever `Pipe::predict` and `draw_token` throw.
std::vector<int64_t> sample(Pipe& pipe, std::vector<int64_t> prompt, const SampleOptions& options);

/// Draws one id from logits [vocabulary], with the calling thread's random numbers. Throws an
/// `Error` if the largest logit is not finite.
int64_t draw_token(const Tensor& logits, const SampleOptions& options);

}  // namespace troupe::lm
