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
  chosen,
  rejected,
  reasoning,
  system,
  history,
  tools,
  documents,
  template_options,
  ignored,
};

/// Maps a data set's column names to `Field`s. Names match in any letter case.
class Columns {
 public:
  /// Takes pairs such as "prompt=frage,completion=antwort,ignore=id". Throws an `InputError` that
  /// lists the known names.
  void add(std::string_view pairs);
  /// Replaces what `column` stands for, as if the user had named it.
  void assign(std::string_view column, Field field);
  /// All that `add` was given.
  const std::string& text() const { return text_; }

  /// The field that the user has assigned to `column`, or else the field that its name usually
  /// means.
  std::optional<Field> field_of(std::string_view column) const;
  bool is_named(std::string_view column) const;
  /// The user's assignments, by column name in lower case.
  const std::map<std::string, Field>& named() const { return named_; }
  /// Whether `key` is ignored inside a message.
  bool ignores_in_message(std::string_view key) const;

 private:
  std::string text_;
  std::map<std::string, Field> named_;
};

}  // namespace troupe::lm
