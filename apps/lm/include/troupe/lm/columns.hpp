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
  /// Takes pairs such as "prompt=frage,completion=antwort,ignore=id". Throws an `InputError` that
  /// lists the known names.
  void add(std::string_view pairs);
  /// All that `add` was given.
  const std::string& text() const { return text_; }

  /// What the user has named `column` as, or else what it is known as.
  std::optional<Field> field_of(std::string_view column) const;
  bool is_named(std::string_view column) const;
  /// The user's names, in lower case.
  const std::map<std::string, Field>& named() const { return named_; }
  /// Whether a key of a message is set aside.
  bool ignores_in_message(std::string_view key) const;

 private:
  std::string text_;
  std::map<std::string, Field> named_;
};

}  // namespace troupe::lm
