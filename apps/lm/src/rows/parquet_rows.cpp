// Reading Parquet through DuckDB's program, which prints the rows as JSON Lines. Debian has no
// library for Parquet, and conda-forge's need a newer libstdc++ than a program built here loads.

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <optional>
#include <system_error>
#include <vector>

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rows/readers.hpp"
#include "text/json.hpp"

namespace troupe::lm {
namespace {

/// Runs a program, with no shell and no environment, and reads what it prints a line at a time.
/// The program is killed with this object.
class ChildOutput {
 public:
  /// The path by which the program opens `input`.
  static constexpr std::string_view input_path = "/dev/fd/3";

  /// A bare name in `command[0]` is looked for on PATH. Throws `std::system_error` if the program
  /// cannot start.
  ChildOutput(std::vector<std::string> command, const Descriptor& input);
  ChildOutput(const ChildOutput&) = delete;
  ChildOutput& operator=(const ChildOutput&) = delete;
  ~ChildOutput();

  /// The next whole line, or the start of a line that is over `max_bytes`. Nothing at the end.
  std::optional<std::string> read_line(size_t max_bytes);

  /// Waits for the program to end. Returns why it failed, or nothing if it did not.
  std::optional<std::string> wait();

 private:
  pid_t pid_ = -1;
  Descriptor output_;
  Descriptor errors_;  // A file in memory, since a second pipe could fill while the first is read.
  std::string buffer_;
  size_t offset_ = 0;  // Of the first byte of `buffer_` that has not been returned.
};

ChildOutput::ChildOutput(std::vector<std::string> command, const Descriptor& input)
    : errors_(::memfd_create("errors", MFD_CLOEXEC)) {
  std::array<int, 2> ends{};
  if (!errors_ || ::pipe2(ends.data(), O_CLOEXEC) != 0) {
    throw std::system_error(errno, std::generic_category());
  }
  output_ = Descriptor(ends[0]);
  const Descriptor write_end(ends[1]);

  std::vector<char*> arguments(command.size() + 1);
  std::ranges::transform(command, arguments.begin(), [](std::string& word) { return word.data(); });
  std::array<char*, 1> environment{};
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, write_end.get(), STDOUT_FILENO);
  ::posix_spawn_file_actions_adddup2(&actions, errors_.get(), STDERR_FILENO);
  ::posix_spawn_file_actions_adddup2(&actions, input.get(), 3);
  ::posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  const int error =
      ::posix_spawnp(&pid_, arguments[0], &actions, nullptr, arguments.data(), environment.data());
  ::posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::system_error(error, std::generic_category());
}

ChildOutput::~ChildOutput() {
  if (pid_ < 0) return;
  ::kill(pid_, SIGKILL);
  TEMP_FAILURE_RETRY(::waitpid(pid_, nullptr, 0));
}

std::optional<std::string> ChildOutput::read_line(size_t max_bytes) {
  constexpr size_t pipe_bytes = 1 << 16;
  size_t end = buffer_.find('\n', offset_);
  while (end == std::string::npos) {
    buffer_.erase(0, std::exchange(offset_, 0));
    const size_t held = buffer_.size();
    if (held > max_bytes) return std::exchange(buffer_, {});
    buffer_.resize(held + pipe_bytes);
    const ssize_t count = TEMP_FAILURE_RETRY(::read(output_.get(), &buffer_[held], pipe_bytes));
    if (count < 0) throw Error("cannot read a program's output: {}", system_message(errno));
    buffer_.resize(held + count);
    if (count == 0) return std::nullopt;
    end = buffer_.find('\n', held);
  }
  const size_t start = std::exchange(offset_, end + 1);
  return buffer_.substr(start, end - start);
}

std::optional<std::string> ChildOutput::wait() {
  int status = 0;
  const pid_t child = std::exchange(pid_, -1);
  TEMP_FAILURE_RETRY(::waitpid(child, &status, 0));
  if (status == 0) return std::nullopt;
  if (WIFSIGNALED(status)) return fmt::format("it was killed by signal {}", WTERMSIG(status));
  std::string errors(300, '\0');
  errors.resize(std::max<ssize_t>(::pread(errors_.get(), errors.data(), errors.size(), 0), 0));
  if (errors.empty()) return fmt::format("it exited with status {}", WEXITSTATUS(status));
  return printable(errors.substr(0, errors.find('\n')));
}

/// Prints a summary of the file, and then its rows. DuckDB gets the file as a descriptor, so no
/// user's text is taken for SQL or for a pattern of names.
constexpr std::string_view parquet_script = R"(
SET autoinstall_known_extensions = false;
SET autoload_known_extensions = false;
SET threads = 1;
SET memory_limit = '2GB';
SET temp_directory = '';
SET enable_external_file_cache = false;
SET allowed_paths = ['{0}', '/dev/stdout'];
SET enable_external_access = false;
CREATE VIEW data AS FROM read_parquet('{0}', hive_partitioning = false);
COPY (SELECT (SELECT count(*) FROM data) AS row_count,
             (SELECT list(column_name) FROM (DESCRIBE data)
              WHERE contains(column_type, 'BLOB')) AS binary_columns)
  TO '/dev/stdout' (FORMAT json);
COPY data TO '/dev/stdout' (FORMAT json);
)";

ChildOutput start_duckdb(const std::filesystem::path& duckdb, const std::filesystem::path& path) {
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file) throw InputError("cannot read {}: {}", path.string(), system_message(errno));
  try {
    return {{duckdb, "-init", "/dev/null", "-batch", "-bail", "-c",
             fmt::format(parquet_script, ChildOutput::input_path)},
            file};
  } catch (const std::system_error& error) {
    if (error.code() != std::errc::no_such_file_or_directory) {
      throw Error("cannot start {} to read {}: {}", duckdb.string(), path.string(), error.what());
    }
    throw InputError(
        "{} is Parquet, which needs DuckDB's program, duckdb, beside troupe or on PATH; install "
        "it with 'micromamba install -c conda-forge duckdb-cli', or export the data as JSON Lines",
        path.string());
  }
}

/// DuckDB prints NaN and Infinity, which JSON does not have. They become null.
std::string without_non_finite(std::string_view json) {
  std::string result;
  bool in_string = false;
  for (size_t i = 0; i < json.size(); ++i) {
    if (!in_string && (json[i] == 'N' || json[i] == 'I')) {
      if (result.ends_with('-')) result.pop_back();
      result += "null";
      i += (json[i] == 'N' ? std::string_view("NaN") : "Infinity").size() - 1;
      continue;
    }
    result += json[i];
    if (json[i] == '"') in_string = !in_string;
    if (json[i] == '\\' && i + 1 < json.size()) result += json[++i];
  }
  return result;
}

/// Parquet gives each struct in a column every field that any other has, with null where it lacked
/// the field.
void drop_null_fields(Row& value) {
  if (!value.is_structured()) return;
  for (Row& part : value) drop_null_fields(part);
  if (!value.is_object()) return;
  Row kept = Row::object();
  for (auto& [key, field] : value.get_ref<Row::object_t&>()) {
    if (!field.is_null()) kept[key] = std::move(field);
  }
  value = std::move(kept);
}

/// DuckDB spells bytes out as \xC3\xA9, which must not be learned as text.
void refuse_binary_columns(const Json& summary, const IsKnownColumn& is_known) {
  for (const Json& name : list_member(summary, "binary_columns")) {
    if (!is_known(checked<std::string>("a column's name", name))) continue;
    throw InputError("the column {} holds bytes and not text; cast it to strings", excerpt(name));
  }
}

}  // namespace

std::filesystem::path duckdb_program() {
  std::error_code ignored;
  const std::filesystem::path beside =
      std::filesystem::read_symlink("/proc/self/exe", ignored).replace_filename("duckdb");
  return exists(beside, ignored) ? beside : "duckdb";
}

void read_parquet_rows(const std::filesystem::path& path, const std::filesystem::path& duckdb,
                       const IsKnownColumn& is_known, const TakeRow& take) {
  ChildOutput output = start_duckdb(duckdb, path);
  int64_t expected = -1;
  if (const auto line = output.read_line(max_record_bytes)) {
    within(path.native(), [&] {
      const Json summary = parse_object(*line);
      expected = required<int64_t>(summary, "row_count", {0, 1e18});
      refuse_binary_columns(summary, is_known);
    });
  }
  int64_t count = 0;
  while (const auto line = output.read_line(max_record_bytes)) {
    const std::string place = fmt::format("row {}", ++count);
    at_place(path, place, [&] {
      if (line->size() > max_record_bytes) {
        throw InputError("it is over {} bytes", max_record_bytes);
      }
      Row row = parse_row_value(without_non_finite(*line));
      drop_null_fields(row);
      take(std::move(row), place);
    });
  }
  if (const auto failure = output.wait(); failure || count != expected) {
    throw InputError(
        "{}, row {}: DuckDB cannot read it ({}); check that the file is whole, and that duckdb is "
        "version 1.4 or later",
        path.string(), count + 1, failure.value_or("it stopped before the last row"));
  }
}

}  // namespace troupe::lm
