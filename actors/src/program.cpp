// The only file that knows CLI11.

#include "troupe/actors/program.hpp"

#include <charconv>
#include <cstdio>

#include <CLI/CLI.hpp>
#include <fmt/ranges.h>

namespace troupe {
namespace {

template <class T>
T parse_number(const std::string& text, Range range, std::string_view kind) {
  T value{};
  const char* last = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data(), last, value);
  const auto wide = static_cast<double>(value);
  if (error == std::errc() && end == last && wide >= range.low && wide <= range.high) return value;
  if (range.high >= 0x1p63) throw InputError("'{}' is not {} from {} up", text, kind, range.low);
  throw InputError("'{}' is not {} from {} to {}", text, kind, range.low, range.high);
}

}  // namespace

int64_t Command::parse_integer(const std::string& text, Range range) {
  return parse_number<int64_t>(text, range, "a whole number");
}

double Command::parse_real(const std::string& text, Range range) {
  return parse_number<double>(text, range, "a number");
}

void Command::flag(const std::string& name, bool& value, const std::string& help) {
  app_->add_flag(name, value, help);
}

void Command::option(const std::string& name, const std::string& placeholder,
                     const std::string& help, Parser parser) {
  const auto parse = [name, parser = std::move(parser)](const std::string& text) {
    try {
      parser(text);
    } catch (const InputError& error) {
      throw InputError("{}: {}", name, error.what());
    }
  };
  app_->add_option_function<std::string>(name, parse, help)
      ->type_name(placeholder)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast)
      ->required(!name.starts_with('-'));
}

void Command::option(const std::string& name, std::filesystem::path& value,
                     const std::string& help) {
  option(name, "PATH", help, [&value](const std::string& text) {
    if (text.empty()) throw InputError("the path is empty");
    value = text;
  });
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

void Command::action(std::function<void()> action) {
  app_->callback([app = app_, action = std::move(action)] {
    if (app->get_subcommands().empty()) action();
  });
}

Program::Program(const std::string& description)
    : app_(std::make_unique<CLI::App>(description, program_invocation_short_name)) {
  app_->require_subcommand(0, 1);
  app_->get_formatter()->column_width(32);
  top().action([this] {
    std::vector<std::string> names;
    for (const CLI::App* command : app_->get_subcommands({})) names.push_back(command->get_name());
    throw InputError("give one of the commands {}; --help describes them", fmt::join(names, ", "));
  });
  add_node_command();
  add_keygen_command();
}

Program::~Program() = default;

Command Program::top() { return Command(*app_); }

Command Program::command(const std::string& name, const std::string& description) {
  return Command(*app_->add_subcommand(name, description));
}

int Program::run(int argc, const char* const* argv) {
  const auto fail = [this](int status) {
    const std::string line = fmt::format("{}: {}\n", app_->get_name(), printable(current_error()));
    std::fputs(line.c_str(), stderr);
    return status;
  };
  try {
    app_->parse(argc, argv);
    if (std::fflush(stdout) != 0) throw Error("cannot write the result: {}", system_message(errno));
    return 0;
  } catch (const CLI::Success& help) {
    return app_->exit(help);
  } catch (const CLI::ParseError&) {
    return fail(2);
  } catch (const InputError&) {
    return fail(2);
  } catch (...) {
    return fail(1);
  }
}

}  // namespace troupe
