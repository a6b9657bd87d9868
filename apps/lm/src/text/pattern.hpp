#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>

namespace troupe::lm {

/// A regular expression from a user's file. One thread at a time may use it. Making one throws an
/// `InputError` if the expression is too long or not valid.
class Pattern {
 public:
  struct Match {
    size_t begin = 0, end = 0;
  };

  /// In Oniguruma's own syntax, which is that of tokenizer.json.
  explicit Pattern(std::string_view expression) : Pattern(expression, Syntax::oniguruma) {}
  static Pattern literal(std::string_view text) { return {text, Syntax::literal}; }
  /// Matches only a whole text, as Python's `re.fullmatch` does.
  static Pattern of_python(std::string_view expression);

  /// The first match that begins at `from` or later. `utf8` must be valid. An expression that
  /// backtracks without bounds gives an `InputError`.
  std::optional<Match> find(std::string_view utf8, size_t from) const;

  /// Calls `visit(part, is_match)` for the matches and for the gaps between them, in order. Only a
  /// match may be empty.
  void each_part(std::string_view utf8, const std::function<void(Match, bool)>& visit) const;

 private:
  enum class Syntax : uint8_t { oniguruma, literal, python };
  struct Compiled;

  Pattern(std::string_view expression, Syntax syntax);

  std::shared_ptr<Compiled> compiled_;
};

}  // namespace troupe::lm
