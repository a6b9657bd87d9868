// The only file that knows CLI11.

#include "troupe/actors/program.hpp"

#include <cstdio>

#include <CLI/CLI.hpp>
#include <fmt/ranges.h>

#include "flags/settings_file.hpp"
#include "flags/spec.hpp"
#include "flags/spelling.hpp"
#include "limits/limits.hpp"
#include "troupe/actors/interrupt.hpp"

namespace troupe {
namespace {

std::vector<std::string> command_names(const CommandSpec& top) {
  std::vector<std::string> names;
  names.reserve(top.commands.size());
  for (const CommandSpec& command : top.commands) names.push_back(command.name);
  return names;
}

/// All of a command's examples, and the first of each command below it.
std::string examples_text(const CommandSpec& command, const std::string& call) {
  std::string text;
  for (const std::string& example : command.examples) {
    text += fmt::format("\n  {} {}", call, example);
  }
  for (const CommandSpec& below : command.commands) {
    if (below.examples.empty()) continue;
    text += fmt::format("\n  {} {} {}", call, below.name, below.examples.front());
  }
  return text.empty() ? text : "Examples:" + text;
}

/// One reading of a command line, which leaves each flag's value in its `FlagSpec`.
class CommandLine {
 public:
  explicit CommandLine(CommandSpec& top) : top_(&top), app_(top.description, top.name) {
    app_.require_subcommand(0, 1);
    app_.get_formatter()->column_width(32);
    declare(app_, top, top.name);
    for (CommandSpec& command : top.commands) {
      declare(*app_.add_subcommand(command.name, command.description), command,
              fmt::format("{} {}", top.name, command.name));
    }
  }

  /// The command to run; null if the answer was the help or the version.
  CommandSpec* parse(int argc, const char* const* argv) {
    const std::vector<const char*> words = with_help_as_flag({argv, argv + argc});
    try {
      app_.parse(static_cast<int>(words.size()), words.data());
    } catch (const CLI::Success& answer) {
      app_.exit(answer);
      return nullptr;
    } catch (const CLI::ExtrasError&) {
      throw InputError(first_extra());
    } catch (const CLI::RequiredError& error) {
      throw InputError(first_missing().value_or(error.what()));
    } catch (const CLI::ParseError& error) {
      throw InputError(error.what());
    }
    for (const std::string& file : files_) {
      if (file.empty()) throw InputError("--config: the path is empty");
      drop_alternatives(read_settings(file, chosen()));
    }
    std::vector<const FlagSpec*> typed;
    for (const auto& [flag, value] : given_) {
      flag->take_from_command_line(value);
      typed.push_back(flag);
    }
    drop_alternatives(typed);
    return &chosen();
  }

 private:
  /// `help [COMMAND]` means `[COMMAND] --help`, unless the program has its own use for the word.
  std::vector<const char*> with_help_as_flag(std::vector<const char*> words) const {
    const std::vector<std::string> names = command_names(*top_);
    if (words.size() < 2 || std::string_view(words[1]) != "help" ||
        std::ranges::count(names, "help") > 0 ||
        std::ranges::any_of(top_->flags, &FlagSpec::is_positional)) {
      return words;
    }
    const std::string topic = words.size() > 2 ? words[2] : "help";
    if (topic == "help" || topic.starts_with('-')) return {words[0], "--help"};
    if (std::ranges::count(names, topic) == 0) throw InputError(unknown_command(topic));
    return {words[0], words[2], "--help"};
  }

  void declare(CLI::App& app, CommandSpec& command, const std::string& call) {
    app.footer(examples_text(command, call));
    if (!command.has("version")) {
      app.set_version_flag("--version",
                           top_->name == "troupe" ? "troupe " TROUPE_VERSION
                                                  : top_->name + ", with Troupe " TROUPE_VERSION,
                           "Print the version and exit");
    }
    if (takes_config(command)) {
      app.add_option("--config", "Read flags from a TOML file; those given here win")
          ->type_name("FILE")
          ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
          ->each([this](const std::string& file) { files_.push_back(file); });
    }
    for (FlagSpec& flag : command.flags) declare(app, flag);
  }

  void declare(CLI::App& app, FlagSpec& flag) {
    flag.values.clear();
    flag.origin.clear();
    if (flag.is_switch()) {
      const auto take = [this, &flag](int64_t count) {
        given_.emplace_back(&flag, count > 0 ? "true" : "false");
      };
      app.add_flag_function(flag.name, take, flag.help)
          ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
      return;
    }
    const auto take = [this, &flag](const CLI::results_t& values) {
      given_.emplace_back(&flag, values.front());  // After "{}", CLI11 2.4 adds a marker.
      return true;
    };
    app.add_option(flag.name, CLI::callback_t(take), flag.help)
        ->type_name(flag.placeholder)
        ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast)
        ->trigger_on_parse(flag.repeats || flag.is_list)
        ->required(flag.is_positional());
  }

  /// One file, or the command line, has `given` these. They override their earlier alternatives.
  void drop_alternatives(const std::vector<const FlagSpec*>& given) const {
    for (FlagSpec& flag : chosen().flags) {
      const auto has = [&](const std::string& name) {
        return std::ranges::count(given, name, &FlagSpec::name) > 0;
      };
      if (std::ranges::any_of(flag.alternatives, has) && !has(flag.name)) flag.values.clear();
    }
  }

  static bool takes_config(const CommandSpec& command) {
    return !command.keys().empty() && !command.has("config");
  }

  CommandSpec& chosen() const {
    const std::vector<CLI::App*> named = app_.get_subcommands();
    if (named.empty()) return *top_;
    return *std::ranges::find(top_->commands, named.front()->get_name(), &CommandSpec::name);
  }

  /// What is wrong with the first argument that nothing took.
  std::string first_extra() const {
    std::vector<std::string> extras = app_.remaining(true);
    std::erase(extras, "--");
    const std::string word = extras.empty() ? "--" : extras.front();
    const CommandSpec& command = chosen();
    if (word.starts_with('-') && word.find_first_not_of('-') != std::string::npos) {
      return unknown_flag(word.substr(0, word.find('=')));
    }
    if (&command != top_) {
      return fmt::format("{} does not expect '{}'; {}", command.name, word,
                         command.has(word) ? fmt::format("did you mean --{}?", word)
                                           : "a value follows its flag, and spaces need quotes");
    }
    return unknown_command(word);
  }

  /// The first required argument that was not given, with its help and an example.
  std::optional<std::string> first_missing() const {
    const CommandSpec& command = chosen();
    const bool is_top = &command == top_;
    const CLI::App& app = is_top ? app_ : *app_.get_subcommands().front();
    for (const FlagSpec& flag : command.flags) {
      if (!flag.is_positional() || app.count(flag.name) > 0) continue;
      std::string text = fmt::format("{} needs {} ({})", command.name, flag.name, flag.help);
      if (command.examples.empty()) return text;
      return fmt::format("{}; for example: {} {}{}", text, top_->name,
                         is_top ? "" : command.name + " ", command.examples.front());
    }
    return {};
  }

  std::string unknown_command(const std::string& word) const {
    const std::string nearest = nearest_name(word, command_names(*top_));
    if (!nearest.empty()) return fmt::format("'{}' is no command; did you mean {}?", word, nearest);
    return fmt::format("'{}' is not one of the commands {}", word,
                       fmt::join(command_names(*top_), ", "));
  }

  std::string unknown_flag(const std::string& flag) const {
    const CommandSpec& command = chosen();
    const std::string key = flag.substr(std::min(flag.find_first_not_of('-'), flag.size()));
    std::vector<std::string> keys = command.keys();
    keys.insert(keys.end(), {"help", "version"});
    if (takes_config(command)) keys.emplace_back("config");

    const std::string nearest = nearest_name(key, keys);
    if (flag == "--" + nearest) {
      return fmt::format("{} must come after the command's name, and before any --", flag);
    }
    std::vector<std::string> owners;
    for (const CommandSpec& other : top_->commands) {
      if (&other != &command && other.has(key)) owners.push_back(other.name);
    }
    std::string remedy = "--help lists the flags";
    if (!owners.empty()) remedy = fmt::format("it is for {}", fmt::join(owners, ", "));
    if (!nearest.empty()) remedy = fmt::format("did you mean --{}?", nearest);
    return fmt::format("{} has no flag {}; {}", command.name, flag, remedy);
  }

  CommandSpec* top_;
  CLI::App app_;
  std::vector<std::string> files_;
  std::vector<std::pair<FlagSpec*, std::string>> given_;
};

void apply_values(const CommandSpec& command) {
  for (const FlagSpec& flag : command.flags) {
    try {
      for (const std::string& value : flag.values) flag.parser(value);
    } catch (const InputError& error) {
      throw InputError("{}: {}", flag.origin, error.what());
    }
  }
}

}  // namespace

Program::Program(const std::string& description)
    : top_(std::make_unique<CommandSpec>(
          CommandSpec{.name = program_invocation_short_name, .description = description})) {
  top().action([this] {
    throw InputError("give one of the commands {}; --help describes them",
                     fmt::join(command_names(*top_), ", "));
  });
  add_node_command();
  add_keygen_command();
  add_status_command();
}

Program::~Program() = default;

Command Program::top() { return Command(*top_); }

Command Program::command(const std::string& name, const std::string& description) {
  top_->commands.push_back({.name = name, .description = description});
  return Command(top_->commands.back());
}

int Program::run(int argc, const char* const* argv) {
  actors::adapt_to_limits();
  const auto fail = [this](int status) {
    const std::string line =
        fmt::format("{}: {}\n", top_->name, printable(actors::current_error_with_limits()));
    std::fputs(line.c_str(), stderr);
    return status;
  };
  try {
    if (const CommandSpec* command = CommandLine(*top_).parse(argc, argv)) {
      if (command != top_.get()) apply_values(*top_);
      apply_values(*command);
      if (command->action) command->wrapper ? command->wrapper(command->action) : command->action();
    }
    if (std::fflush(stdout) != 0) throw Error("cannot write the result: {}", system_message(errno));
    return 0;
  } catch (const InputError&) {
    return fail(2);
  } catch (const Interrupted& stop) {
    return fail(128 + stop.signal());
  } catch (...) {
    return fail(1);
  }
}

}  // namespace troupe
