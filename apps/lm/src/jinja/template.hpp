#pragma once

// Jinja2 as `transformers` sets it up for chat templates. docs/jinja.md lists what is supported.
// Whatever is not supported is an error, so that a text never differs from Jinja2's unnoticed.
//
//   source -> lexer -> parser -> scopes -> Program -> interpreter -> Rendering
//
// Every failure is an `InputError` whose message starts with "line N: ".

#include <cstddef>
#include <ctime>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json_fwd.hpp>

namespace troupe::lm::jinja {

/// Bytes of a rendering's text.
struct Span {
  size_t begin = 0, end = 0;
};

struct Rendering {
  std::string text;
  std::vector<Span> generations;  ///< The `{% generation %}` blocks.
};

struct Program;

/// A parsed template. It is immutable, so any number of threads may render it at once.
class Template {
 public:
  explicit Template(std::string_view source);

  /// Without `now`, the function `strftime_now` is undefined.
  Rendering render(const nlohmann::ordered_json& variables,
                   const std::optional<std::tm>& now) const;

 private:
  std::shared_ptr<const Program> program_;
};

}  // namespace troupe::lm::jinja
