// The only file that knows toml++.

#include "flags/settings_file.hpp"

#include <algorithm>
#include <sstream>

#include <toml++/toml.h>

#include "flags/number.hpp"
#include "flags/spelling.hpp"
#include "troupe/tensor/error.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe {
namespace {

// A TOML string is Unicode, but a path is any bytes. Those are written { percent-encoded = "%E9" }.
constexpr std::string_view encoded_key = "percent-encoded";

std::string percent_encode(std::string_view bytes) {
  std::string text;
  for (const char c : bytes) {
    const auto byte = static_cast<unsigned char>(c);
    text += byte >= 0x80 || c == '%' ? fmt::format("%{:02X}", byte) : std::string(1, c);
  }
  return text;
}

std::string percent_decode(std::string_view text) {
  std::string bytes;
  for (size_t i = 0; i < text.size(); ++i) {
    auto byte = static_cast<unsigned char>(text[i]);
    if (byte == '%') {
      const std::string_view digits = text.substr(i + 1, 2);
      const auto [end, error] = std::from_chars(digits.begin(), digits.end(), byte, 16);
      if (end - digits.begin() != 2) {
        throw InputError("two hexadecimal digits must follow each %");
      }
      i += 2;
    }
    bytes += static_cast<char>(byte);
  }
  return bytes;
}

std::string toml_string(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (c == '"' || c == '\\') quoted += '\\';
    quoted += byte < 0x20 || byte == 0x7F ? fmt::format("\\u{:04X}", byte) : std::string(1, c);
  }
  return quoted + '"';
}

/// False for text that is not UTF-8.
bool fits_toml_string(const std::string& text) try {
  return toml::parse("key = " + toml_string(text))["key"].value<std::string>() == text;
} catch (const toml::parse_error&) {
  return false;
}

std::string toml_text(const std::string& text) {
  if (fits_toml_string(text)) return toml_string(text);
  return fmt::format("{{ {} = {} }}", encoded_key, toml_string(percent_encode(text)));
}

std::string toml_value(const FlagSpec& flag, const std::string& value) {
  if (flag.is_switch()) return value;
  if (flag.is_number()) {  // Spelled anew, since TOML takes neither 007 nor .5
    if (const auto whole = as_number<int64_t>(value)) return fmt::to_string(*whole);
    if (const auto real = as_number<double>(value)) return fmt::to_string(*real);
  }
  return toml_text(value);
}

std::optional<std::string> text_of(const toml::node& node) {
  if (const toml::table* table = node.as_table(); table != nullptr && table->size() == 1) {
    const auto encoded = (*table)[encoded_key].value_exact<std::string>();
    return encoded ? std::optional(percent_decode(*encoded)) : std::nullopt;
  }
  return node.value_exact<std::string>();
}

/// The value as the command line would spell it.
std::string flag_value(const FlagSpec& flag, const toml::node& node) {
  const std::optional<std::string> text = text_of(node);
  if (text && text->find('\0') != std::string::npos) throw InputError("it holds a NUL character");

  const char* wanted = "a string in quotes, spelled as on the command line";
  if (flag.is_switch()) {
    if (node.is_boolean()) return node.as_boolean()->get() ? "true" : "false";
    wanted = "true or false";
  } else if (flag.is_number()) {
    if (node.is_integer()) return fmt::to_string(node.as_integer()->get());
    if (node.is_floating_point()) return fmt::to_string(node.as_floating_point()->get());
    if (text && !as_number<double>(*text)) return *text;  // A word, for the flag to judge.
    wanted = "a number without quotes";
  } else if (text) {
    return *text;
  }
  std::ostringstream type;
  type << node.type();
  throw InputError("it takes {}, but this is a TOML {}", wanted, type.str());
}

std::vector<std::string> flag_values(const FlagSpec& flag, const toml::node& node) {
  if (!flag.repeats || !node.is_array()) return {flag_value(flag, node)};
  std::vector<std::string> values;
  for (const toml::node& element : *node.as_array()) values.push_back(flag_value(flag, element));
  if (values.empty()) throw InputError("the list is empty");
  return values;
}

toml::table parse_settings(const std::filesystem::path& path) {
  constexpr int64_t most_bytes = 1 << 20;
  // toml++ limits how deep brackets nest, but a.b.c... can overflow its stack.
  constexpr int64_t most_dots = 4096;

  const InputFile file(path);
  if (file.size() > most_bytes) {
    throw InputError("{} has {} bytes, but a --config file may have 1 MiB", path.string(),
                     file.size());
  }
  const std::string text = file.read(0, file.size());
  if (text.find('\0') != std::string::npos) {
    throw InputError("{} is binary or UTF-16, but TOML is UTF-8 text", path.string());
  }
  if (std::ranges::count(text, '.') > most_dots) {
    throw InputError("{} has over {} dots, so its keys might nest too deeply", path.string(),
                     most_dots);
  }
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    throw InputError("{}:{}: this is not TOML. {}", path.string(), error.source().begin.line,
                     error.description());
  }
}

std::string unknown_key(const CommandSpec& command, std::string_view key, const toml::node& node) {
  constexpr size_t most_shown = 64;
  if (node.is_table() || node.is_array_of_tables()) {
    return fmt::format("'{}' is a table, but settings stand outside any",
                       key.substr(0, most_shown));
  }
  const std::string nearest = nearest_name(key, command.keys());
  return fmt::format("{} has no setting '{}'; {}", command.name, key.substr(0, most_shown),
                     nearest.empty() ? "a key is a flag from --help, without its dashes"
                                     : fmt::format("did you mean {}?", nearest));
}

}  // namespace

std::vector<const FlagSpec*> read_settings(const std::filesystem::path& path,
                                           CommandSpec& command) {
  std::vector<const FlagSpec*> given;
  const toml::table table = parse_settings(path);
  for (const auto& [key, node] : table) {
    const std::string place = fmt::format("{}:{}", path.string(), key.source().begin.line);
    if (!command.has(key.str())) {
      throw InputError("{}: {}", place, unknown_key(command, key.str(), node));
    }
    FlagSpec& flag = *std::ranges::find(command.flags, key.str(), &FlagSpec::key);
    flag.origin = fmt::format("{}: {}", place, key.str());
    try {
      flag.values = flag_values(flag, node);
    } catch (const InputError& error) {
      throw InputError("{}: {}", flag.origin, error.what());
    }
    given.push_back(&flag);
  }
  return given;
}

std::string setting_line(const FlagSpec& flag) {
  const std::string key = flag.key();
  const bool is_bare = key.find_first_of(".?@") == std::string::npos;
  std::string text;
  for (const std::string& value : flag.values) {
    text += (text.empty() ? "" : ", ") + toml_value(flag, value);
  }
  if (flag.values.size() > 1) text = fmt::format("[{}]", text);
  return fmt::format("{} = {}\n", is_bare ? key : toml_string(key), text);
}

}  // namespace troupe
