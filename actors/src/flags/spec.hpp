#pragma once

// A command line as data. `Command` writes it, and the command line and --config fill in values.

#include <functional>
#include <list>
#include <string>
#include <string_view>
#include <vector>

namespace troupe {

struct FlagSpec {
  /// As "--min-lr" or "-v,--verbose"; without dashes for a positional argument.
  std::string name;
  /// Empty for a switch, whose value is "true" or "false".
  std::string placeholder;
  std::string help;
  std::function<void(const std::string&)> parser;
  /// Whether it takes every value that it is given, and not only the last.
  bool repeats = false;
  /// Whether its value is a list with commas, to which each use on the command line adds.
  bool is_list = false;

  std::vector<std::string> values;
  /// What an error about `values` names: the flag, or a file's line.
  std::string origin;
  /// The names of the flags that say the same thing in another way.
  std::vector<std::string> alternatives;

  bool is_switch() const { return placeholder.empty(); }
  bool is_positional() const { return !name.starts_with('-'); }
  bool is_number() const {
    return placeholder == "N" || placeholder == "X" || placeholder == "SECONDS";
  }
  /// The long name without its dashes; empty if there is none.
  std::string key() const;
  /// The first value replaces a file's. Later ones add to a repeated flag or a list.
  void take_from_command_line(const std::string& value);
};

struct CommandSpec {
  std::string name;
  std::string description;
  std::vector<FlagSpec> flags;
  std::vector<std::string> examples;
  std::function<void()> action;
  std::list<CommandSpec> commands;
  /// If set, it is run in place of `action`, and may call that.
  std::function<void(const std::function<void()>& action)> wrapper;

  /// Those of its flags' keys that are not empty.
  std::vector<std::string> keys() const;
  bool has(std::string_view key) const;
  bool was_given(std::string_view key) const;
};

}  // namespace troupe
