#pragma once

// For tests that span processes.

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <sys/types.h>

#include "support/files.hpp"
#include "troupe/actors/address.hpp"

namespace troupe::test {

/// The rest of a test program's `main`. As `PROGRAM node` it serves, which lets a `Cluster` start
/// it. Otherwise it runs the tests, with credentials of their own.
int run_tests(int argc, char** argv);

/// Polls `condition` until it holds. The deadline only keeps a broken test from hanging.
bool eventually(const std::function<bool()>& condition);

/// A loopback address at which nothing listens.
HostPort unused_address();

bool is_running(pid_t process);

/// A child process whose output is kept. It is killed when this ends.
class Process {
 public:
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
