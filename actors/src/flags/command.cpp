#include <algorithm>
#include <charconv>
#include <map>
#include <utility>

#include <fmt/ranges.h>

#include "flags/number.hpp"
#include "flags/settings_file.hpp"
#include "flags/spec.hpp"
#include "troupe/actors/program.hpp"

namespace troupe {
namespace {

template <class T>
T number_in_range(const std::string& text, Range range, std::string_view kind) {
  if (const std::optional<T> value = as_number<T>(text)) {
    const auto wide = static_cast<double>(*value);
    if (wide >= range.low && wide <= range.high) return *value;
  }
  if (range.high >= 0x1p63) throw InputError("'{}' is not {} from {} up", text, kind, range.low);
  throw InputError("'{}' is not {} from {} to {}", text, kind, range.low, range.high);
}

std::filesystem::path parse_path(const std::string& text) {
  if (text.empty()) throw InputError("the path is empty");
  return text;
}

}  // namespace

std::string FlagSpec::key() const {
  const size_t dashes = name.find("--");
  if (dashes == std::string::npos) return "";
  const std::string rest = name.substr(dashes + 2);
  return rest.substr(0, rest.find(','));
}

void FlagSpec::take_from_command_line(const std::string& value) {
  const bool is_first = std::exchange(origin, name) != name;
  if (!is_first && repeats) {
    values.push_back(value);
  } else if (!is_first && is_list) {
    values.back() += "," + value;
  } else {
    values = {value};
  }
}

std::vector<std::string> CommandSpec::keys() const {
  std::vector<std::string> keys;
  for (const FlagSpec& flag : flags) {
    if (!flag.key().empty()) keys.push_back(flag.key());
  }
  return keys;
}

bool CommandSpec::has(std::string_view key) const {
  return !key.empty() && std::ranges::find(flags, key, &FlagSpec::key) != flags.end();
}

bool CommandSpec::was_given(std::string_view key) const {
  const auto flag = std::ranges::find(flags, key, &FlagSpec::key);
  return flag != flags.end() && !flag->values.empty();
}

int64_t parse_size(std::string_view text) {
  static const std::map<std::string_view, double> units{
      {"KB", 1e3},     {"MB", 1e6},     {"GB", 1e9},     {"TB", 1e12},
      {"KiB", 0x1p10}, {"MiB", 0x1p20}, {"GiB", 0x1p30}, {"TiB", 0x1p40}};
  if (text == "0") return 0;
  double amount = 0;
  const auto [rest, error] = std::from_chars(text.begin(), text.end(), amount);
  const auto unit = units.find({rest, text.end()});
  if (error != std::errc() || unit == units.end() ||
      !(amount >= 0 && amount * unit->second < 1e18)) {
    throw InputError("'{}' is not a size such as 500MB or 2GB", text);
  }
  return static_cast<int64_t>(amount * unit->second);
}

int64_t Command::parse_integer(const std::string& text, Range range) {
  return number_in_range<int64_t>(text, range, "a whole number");
}

double Command::parse_real(const std::string& text, Range range) {
  return number_in_range<double>(text, range, "a number");
}

void Command::flag(const std::string& name, bool& value, const std::string& help) {
  spec_->flags.push_back(
      {name, "", help, [&value](const std::string& text) { value = text == "true"; }});
}

void Command::option(const std::string& name, const std::string& placeholder,
                     const std::string& help, Parser parser) {
  spec_->flags.push_back(
      {name, placeholder.empty() ? "TEXT" : placeholder, help, std::move(parser)});
}

void Command::option(const std::string& name, std::filesystem::path& value,
                     const std::string& help) {
  option(name, "PATH", help, [&value](const std::string& text) { value = parse_path(text); });
}

void Command::repeated_option(const std::string& name, const std::string& placeholder,
                              const std::string& help,
                              std::function<void(const std::string&)> parser) {
  option(name, placeholder, help, std::move(parser));
  spec_->flags.back().repeats = true;
}

void Command::list_option(const std::string& name, const std::string& placeholder,
                          const std::string& help, std::function<void(const std::string&)> parser) {
  option(name, placeholder, help, std::move(parser));
  spec_->flags.back().is_list = true;
}

void Command::option(const std::string& name, std::vector<std::filesystem::path>& values,
                     const std::string& help) {
  repeated_option(name, "PATH", help,
                  [&values](const std::string& text) { values.push_back(parse_path(text)); });
}

void Command::option(const std::string& name, std::string& value,
                     const std::vector<std::string>& choices, const std::string& help) {
  option(name, fmt::to_string(fmt::join(choices, "|")),
         fmt::format("{} (default: {})", help, value), [&value, choices](const std::string& text) {
           if (std::ranges::find(choices, text) == choices.end()) {
             throw InputError("'{}' is not one of: {}", text, fmt::join(choices, ", "));
           }
           value = text;
         });
}

void Command::alternatives(const std::string& first, const std::string& second) {
  for (FlagSpec& flag : spec_->flags) {
    if (flag.name == first) flag.alternatives.push_back(second);
    if (flag.name == second) flag.alternatives.push_back(first);
  }
}

void Command::action(std::function<void()> action) { spec_->action = std::move(action); }

void Command::example(const std::string& arguments) { spec_->examples.push_back(arguments); }

std::string Command::settings(const std::vector<std::string>& without) const {
  std::string text;
  for (const FlagSpec& flag : spec_->flags) {
    if (flag.values.empty() || flag.key().empty()) continue;
    if (std::ranges::find(without, "--" + flag.key()) == without.end()) text += setting_line(flag);
  }
  return text;
}

}  // namespace troupe
