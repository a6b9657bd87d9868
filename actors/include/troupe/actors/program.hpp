#pragma once

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "troupe/actors/cluster.hpp"

namespace troupe {

struct CommandSpec;

/// The values that a numeric flag takes, both ends included.
struct Range {
  double low = 0;
  double high = std::numeric_limits<double>::max();
};

/// Bytes, from a text such as "500MB", "2GiB" or "0". Anything else is an `InputError`.
int64_t parse_size(std::string_view text);

/// The flags of a program or of one of its commands. Each flag writes to a variable, whose value
/// beforehand is the default. The variables must outlive `Program::run`. A `Command` is a handle,
/// whose copies are valid while its `Program` lives.
///
/// `--config FILE` gives flags in TOML, as `min-lr = 1e-4`, and the command line overrides them.
class Command {
 public:
  using Parser = std::function<void(const std::string&)>;

  void flag(const std::string& name, bool& value, const std::string& help);
  void option(const std::string& name, std::filesystem::path& value, const std::string& help);
  /// A flag that may be repeated; in TOML, a string or an array of strings. The values of the
  /// command line replace those of a file.
  void repeated_option(const std::string& name, const std::string& placeholder,
                       const std::string& help, std::function<void(const std::string&)> parser);
  /// A flag whose value is a list with commas. For `--x a --x b,c`, `parser` gets "a,b,c".
  void list_option(const std::string& name, const std::string& placeholder, const std::string& help,
                   std::function<void(const std::string&)> parser);
  /// A repeated flag of paths.
  void option(const std::string& name, std::vector<std::filesystem::path>& values,
              const std::string& help);
  void option(const std::string& name, std::string& value, const std::vector<std::string>& choices,
              const std::string& help);

  template <class T>
    requires std::is_arithmetic_v<T>
  void option(const std::string& name, T& value, Range range, const std::string& help) {
    option(name, placeholder<T>, fmt::format("{} (default: {})", help, value),
           [&value, range](const std::string& text) { value = parse<T>(text, range); });
  }

  /// A number of seconds, which need not be whole.
  void seconds(const std::string& name, Range range, const std::string& help,
               std::function<void(std::chrono::milliseconds)> take);

  template <class T>
  void option(const std::string& name, std::optional<T>& value, Range range,
              const std::string& help) {
    option(name, placeholder<T>, help,
           [&value, range](const std::string& text) { value = parse<T>(text, range); });
  }

  /// `parser` throws an `InputError` for a value that it does not take. In TOML, the value is a
  /// number if the placeholder is N, X or SECONDS, and otherwise a string. A name without dashes
  /// makes a required argument, which only the command line gives.
  void option(const std::string& name, const std::string& placeholder, const std::string& help,
              Parser parser);

  /// For two flags that have been added, and say one thing in different ways: either one on the
  /// command line overrides both in a file.
  void alternatives(const std::string& first, const std::string& second);

  /// --credentials, --transport and --patience.
  void node_options(NodeOptions& options);
  /// Those, and --stages, --nodes, --nodes-file and --threads. If srun, mpirun or torchrun has
  /// started several processes, each becomes a node, and only rank 0 runs the command's action,
  /// with those nodes in `options`.
  void cluster_options(ClusterOptions& options);

  /// What to do once the flags are read.
  void action(std::function<void()> action);

  /// Adds an example to --help. `arguments` is what follows the program's and the command's name.
  void example(const std::string& arguments);

  /// Within the action: the flags that this run was given, on the command line or by --config, as
  /// TOML that --config reads back. It leaves out defaults, and the flags named in `without`.
  std::string settings(const std::vector<std::string>& without = {}) const;

 private:
  friend class Program;

  explicit Command(CommandSpec& spec) : spec_(&spec) {}

  void cache_options(NodeOptions& options);
  void launcher_options(ClusterOptions& options);

  template <class T>
  static constexpr const char* placeholder = std::integral<T> ? "N" : "X";

  template <class T>
  static T parse(const std::string& text, Range range) {
    range.high = std::min(range.high, static_cast<double>(std::numeric_limits<T>::max()));
    if constexpr (std::integral<T>) {
      return static_cast<T>(parse_integer(text, range));
    } else {
      return static_cast<T>(parse_real(text, range));
    }
  }
  static int64_t parse_integer(const std::string& text, Range range);
  static double parse_real(const std::string& text, Range range);

  CommandSpec* spec_;
};

/// A command line that has the commands `node`, `keygen` and `status`, the flags --help, --version
/// and --config, and whatever the caller adds. One thread at a time may use it and its commands.
class Program {
 public:
  explicit Program(const std::string& description);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program();

  /// The flags and the action for when no command is given.
  Command top();
  Command command(const std::string& name, const std::string& description);

  /// Parses and acts. An exception becomes one line on standard error. Returns the exit status:
  /// 0 when done, 2 for wrong usage or an `InputError`, 128 plus the signal for `Interrupted`, and
  /// 1 for any other failure.
  int run(int argc, const char* const* argv);

 private:
  void add_node_command();
  void add_keygen_command();
  void add_status_command();

  std::unique_ptr<CommandSpec> top_;
};

/// The whole of `main` for most programs. As `PROGRAM node` it serves; otherwise it makes a cluster
/// from the flags and calls `driver`. Register models and functions first. The exit status is as
/// for `Program::run`.
int run(int argc, const char* const* argv, const std::function<void(Cluster&)>& driver);

}  // namespace troupe
