#include "tokenizer/steps.hpp"

#include <algorithm>

namespace troupe::lm {

void refuse_step(std::string_view part, const Json& step) {
  throw InputError("the {} {} is not supported", part, excerpt(member(step, "type")));
}

std::vector<const Json*> steps_of(const Json& part, const char* key) {
  constexpr size_t max_steps = 16;
  if (part.is_null()) return {};
  if (type_of(part) != "Sequence") return {&part};
  std::vector<const Json*> steps;
  for (const Json& inner : list_member(part, key)) {
    std::ranges::copy(steps_of(inner, key), std::back_inserter(steps));
    if (steps.size() > max_steps) throw InputError("it has more than {} {}", max_steps, key);
  }
  return steps;
}

Pattern pattern_of(const Json& step) {
  const Json& pattern = member(step, "pattern");
  return pattern.contains("String") ? Pattern::literal(required<std::string>(pattern, "String"))
                                    : Pattern(required<std::string>(pattern, "Regex"));
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (size_t at = 0; (at = text.find(from)) != std::string_view::npos;) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return result.append(text);
}

}  // namespace troupe::lm
