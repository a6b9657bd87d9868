#include "rows/child_output.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <system_error>

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "troupe/tensor/error.hpp"

namespace troupe::lm {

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

}  // namespace troupe::lm
