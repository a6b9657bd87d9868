#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace troupe::lm {

/// What a column of a table, or a key of a record, can stand for.
enum class Field : uint8_t {
  text,
  prompt,
  completion,
  messages,
  user,
  input,  ///< It follows `user` in the same message.
  assistant,
  reasoning,
  system,
  history,
  tools,
  documents,
  template_options,
  ignored,
};

/// Which column is which. Names match in any letter case.
class Columns {
 public:
  /// From "prompt=frage,completion=antwort". Throws an `InputError` that lists the known names.
  static Columns parse(std::string_view text);

  /// What the user has named `column` as, or else what it is known as.
  std::optional<Field> field_of(std::string_view column) const;
  bool is_named(std::string_view column) const;
  /// The user's names, in lower case.
  const std::map<std::string, Field>& named() const { return named_; }

 private:
  std::map<std::string, Field> named_;
};

}  // namespace troupe::lm
