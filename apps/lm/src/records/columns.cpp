#include "troupe/lm/columns.hpp"

#include <ranges>
#include <set>

#include "text/unicode.hpp"
#include "troupe/tensor/error.hpp"

namespace troupe::lm {
namespace {

constexpr auto all_others = "*";

std::optional<Field> known_field(const std::string& name) {
  using enum Field;
  static const std::map<std::string, Field> known{
      {"text", text},
      {"prompt", prompt},
      {"completion", completion},
      {"messages", messages},
      {"conversations", messages},
      {"conversation", messages},
      {"user", user},
      {"instruction", user},
      {"question", user},
      {"input", input},
      {"context", input},
      {"assistant", assistant},
      {"output", assistant},
      {"response", assistant},
      {"answer", assistant},
      {"chosen", chosen},
      {"rejected", rejected},
      {"reasoning", reasoning},
      {"reasoning_content", reasoning},
      {"thinking", reasoning},
      {"system", system},
      {"system_prompt", system},
      {"history", history},
      {"tools", tools},
      {"functions", tools},
      {"documents", documents},
      {"chat_template_kwargs", template_options},
  };
  const auto found = known.find(name);
  return found == known.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace

void Columns::add(std::string_view pairs) {
  if (valid_length(pairs) != pairs.size()) throw InputError("it is not valid UTF-8");
  for (const auto part : std::views::split(pairs, ',')) {
    const std::string_view pair(part.begin(), part.end());
    const size_t equals = pair.find('=');
    const std::string name = folded(pair.substr(0, equals));
    const std::optional<Field> field = name == "ignore" ? Field::ignored : known_field(name);
    const std::string column =
        equals == std::string_view::npos ? "" : folded(pair.substr(equals + 1));
    if (!field || column.empty() || (column == all_others && field != Field::ignored)) {
      throw InputError(
          "'{}' is not NAME=COLUMN, where NAME is text, prompt, completion, messages, user, input, "
          "assistant, chosen, rejected, reasoning, system, history, tools, documents or ignore",
          pair);
    }
    if (!named_.emplace(column, *field).second) {
      throw InputError("the column '{}' is named twice", column);
    }
  }
  text_ += fmt::format("{}{}", text_.empty() ? "" : ",", pairs);
}

void Columns::assign(std::string_view column, Field field) { named_[folded(column)] = field; }

std::optional<Field> Columns::field_of(std::string_view column) const {
  const std::string name = folded(column);
  if (const auto found = named_.find(name); found != named_.end()) return found->second;
  static const std::set<std::string> basic{"text", "prompt", "completion", "messages"};
  return named_.contains(all_others) && !basic.contains(name) ? Field::ignored : known_field(name);
}

bool Columns::ignores_in_message(std::string_view key) const {
  static const std::set<std::string> basic{"role", "from", "content", "value"};
  const std::string name = folded(key);
  if (basic.contains(name)) return false;
  return named_.contains(all_others) ||
         (named_.contains(name) && named_.at(name) == Field::ignored);
}

bool Columns::is_named(std::string_view column) const { return named_.contains(folded(column)); }

}  // namespace troupe::lm
