#pragma once

#include <functional>

#include "tokenizer/steps.hpp"

namespace troupe::lm {

/// Rewrites a text before it is split into words.
class TextNormalizer {
 public:
  TextNormalizer() = default;
  /// From the "normalizer" of a tokenizer.json. Unless `may_prepend`, Prepend does nothing.
  TextNormalizer(const Json& part, bool may_prepend);

  /// A text that loses its first characters is no longer at the start.
  std::string operator()(std::string_view text, Place& place) const;

 private:
  std::vector<std::function<std::string(std::string_view, Place&)>> steps_;
};

}  // namespace troupe::lm
