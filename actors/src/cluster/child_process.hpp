#pragma once

#include <chrono>
#include <future>
#include <string>
#include <thread>
#include <vector>

#include <sys/types.h>

namespace troupe {

/// This program again. The kernel kills it when this process dies, however that happens, and so
/// does the destructor. It ignores Ctrl-C, which is its parent's to act on.
class ChildProcess {
 public:
  struct End {
    bool is_clean = false;  ///< It exited with status 0.
    std::string description;
  };

  /// `variables`, each "NAME=value", go before those that it inherits. It also inherits
  /// `descriptor`.
  ChildProcess(std::vector<std::string> arguments, std::vector<std::string> variables,
               int descriptor = -1);
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess();

  pid_t pid() const { return pid_; }
  void kill() const;
  const End& await_end() const { return end_.get(); }
  /// How the process ended, waiting a moment for that; empty if it runs on.
  std::string fate(std::chrono::milliseconds moment = std::chrono::milliseconds(200)) const;

 private:
  pid_t pid_ = -1;
  std::shared_future<End> end_;
  std::thread parent_;
};

/// In such a child: takes the program's name, or else `ps` would call it "exe".
void take_program_name();

}  // namespace troupe
