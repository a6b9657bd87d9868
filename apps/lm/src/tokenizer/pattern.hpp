#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace troupe::lm {

/// A regular expression as tokenizer.json writes them. One thread at a time may use it.
class Pattern {
 public:
  struct Match {
    size_t begin = 0, end = 0;
  };

  /// Both throw an `InputError` for an expression that is too long or not valid.
  explicit Pattern(std::string_view expression);
  static Pattern literal(std::string_view text);

  /// The first match that begins at `from` or later. `utf8` must be valid. An expression that
  /// backtracks without bounds gives an `InputError`.
  std::optional<Match> find(std::string_view utf8, size_t from) const;

 private:
  struct Compiled;
  std::shared_ptr<Compiled> compiled_;
};

}  // namespace troupe::lm
