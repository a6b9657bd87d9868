#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "troupe/actors/wire.hpp"

namespace troupe::lm {

/// How a token is drawn from a model's logits. The steps apply in the order of these fields.
struct Sampling {
  std::map<int64_t, double> logit_bias;  ///< Added to these tokens' logits.
  /// Divides the positive logits of the text's tokens, the prompt's included, and multiplies their
  /// negative logits.
  double repetition_penalty = 1;
  /// Subtracted from a drawn token's logit: once, and once for each time that it was drawn.
  double presence_penalty = 0, frequency_penalty = 0;
  double temperature = 0.8;  ///< 0 takes the likeliest token.
  int64_t top_k = 0;         ///< Keeps that many of the likeliest tokens; 0 for all.
  /// Of those, keeps the fewest likeliest tokens that have this share of their probability.
  double top_p = 1;
  /// Of those, keeps the tokens that are at least this likely, relative to the likeliest.
  double min_p = 0;
  uint64_t seed = 0;

  TROUPE_FIELDS(logit_bias, repetition_penalty, presence_penalty, frequency_penalty, temperature,
                top_k, top_p, min_p, seed)

  /// Throws an `InputError` for a value out of range, or a bias outside the vocabulary.
  void check(int64_t vocabulary) const;
  bool has_penalties() const {
    return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0;
  }
};

/// All that decides one token, beside its logits.
struct Draw {
  Sampling sampling;
  int64_t drawn = 0;  ///< The tokens drawn so far. With the seed, it decides the random number.
  std::vector<int64_t> text;  ///< The prompt and those tokens. Only penalties need it.

  TROUPE_FIELDS(sampling, drawn, text)
};

/// What `draw_token` gives if a logit is NaN, or the largest is not finite.
inline constexpr int64_t no_token = -1;

int64_t draw_token(std::span<const float> logits, const Draw& draw);

}  // namespace troupe::lm
