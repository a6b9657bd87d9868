#pragma once

// For tests that span processes.

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <sys/types.h>

#include "troupe/actors/address.hpp"
#include "troupe/testing/files.hpp"

namespace troupe::test {

/// The rest of a test program's `main`. As `PROGRAM node` it serves, which lets a `Cluster` start
/// it. Otherwise it returns `tests()`, which get credentials of their own.
int serve_or_test(int argc, const char* const* argv, const std::function<int()>& tests);

/// Polls `condition` until it holds. False after two minutes, so that no broken test hangs.
bool eventually(const std::function<bool()>& condition);

/// A loopback address at which nothing listens.
HostPort unused_address();

/// False for a process that has ended, even if nothing has waited for it yet.
bool is_running(pid_t process);

/// A child process whose output is kept. It is killed when this ends.
class Process {
 public:
  /// "/proc/self/exe" with `{"node"}` starts a node that has the test program's own models.
  Process(const std::filesystem::path& program, const std::vector<std::string>& arguments);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t pid() const { return pid_; }
  std::string out() const { return read_file(folder_ / "out"); }
  std::string err() const { return read_file(folder_ / "err"); }

  void signal(int number) const;
  /// The exit status, or 128 plus the signal that ended it.
  int wait();
  /// For a `node`: where it says that it listens.
  HostPort address() const;

 private:
  TempDir folder_;
  pid_t pid_ = 0;
  std::optional<int> status_;
};

}  // namespace troupe::test
