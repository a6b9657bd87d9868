#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <sys/types.h>

#include "troupe/tensor/file.hpp"

namespace troupe::lm {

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

}  // namespace troupe::lm
