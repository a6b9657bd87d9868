#pragma once

// What a generator sends through the layers. The input is {ids [1, time], an encoded `Group`}, and
// the head answers with the drawn tokens, one for each segment that has a draw.

#include <optional>

#include "troupe/lm/sampling.hpp"

namespace troupe::lm {

/// The tokens that one sequence has in a pass: part of its prompt, or its latest token.
struct Segment {
  int64_t cached = 0;  ///< Its earlier tokens.
  int64_t length = 0;
  /// With the part of the prompt that is yet to come. LongRoPE chooses its frequencies by this.
  int64_t text_length = 0;
  std::vector<int64_t> pages;  ///< As in `PagedSequence`.
  int64_t slot = 0;            ///< Names its state in the recurrent layers.
  std::optional<Draw> draw;    ///< For the token after these, unless the prompt goes on.

  TROUPE_FIELDS(cached, length, text_length, pages, slot, draw)
};

/// The sequences that share a pass. Their tokens lie end to end.
struct Group {
  std::vector<Segment> segments;
  int64_t cache_pages = 0;  ///< The size that the cache must have by now.

  TROUPE_FIELDS(segments, cache_pages)
};

}  // namespace troupe::lm
