#pragma once

// What the parts of a tokenizer share.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/json.hpp"
#include "text/pattern.hpp"

namespace troupe::lm {

/// Where a piece of text begins, which decides whether some steps put a space before it.
enum class Place : uint8_t {
  start,         ///< At the start of a text.
  after_break,   ///< After an added token, or where an earlier step has split the text.
  continuation,  ///< In the middle of what an earlier call encoded the start of.
};

/// The place of the part at `offset` in a piece.
inline Place place_at(size_t offset, Place piece) {
  return offset == 0 ? piece : Place::after_break;
}

inline std::string type_of(const Json& step) { return required<std::string>(step, "type"); }

[[noreturn]] void refuse_step(std::string_view part, const Json& step);

/// The steps of a part that is null, one step, or a Sequence of those under `key`.
std::vector<const Json*> steps_of(const Json& part, const char* key);

/// A step's "pattern", which is a String or a Regex.
Pattern pattern_of(const Json& step);

/// `text` with each `from`, which is not empty, replaced.
std::string replace_all(std::string_view text, std::string_view from, std::string_view to);

}  // namespace troupe::lm
