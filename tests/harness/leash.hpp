#pragma once

#include <algorithm>
#include <filesystem>
#include <functional>
#include <string>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "troupe/tensor/file.hpp"
#include "troupe/testing/processes.hpp"

namespace troupe::test {

/// The driver's metrics, through a small pipe. So it is never more than some 30 steps ahead of the
/// test, however the two are scheduled.
class Leash {
 public:
  explicit Leash(const std::filesystem::path& path) {
    ::mkfifo(path.c_str(), 0600);
    pipe_ = Descriptor(::open(path.c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC));
    ::fcntl(pipe_.get(), F_SETPIPE_SZ, 4096);
  }

  /// Lets the driver go on, a step at a time, until `condition` holds.
  bool until(const std::function<bool()>& condition) {
    return eventually([&] {
      while (!condition()) {
        if (!read_line()) return false;
      }
      return true;
    });
  }

  /// Likewise, but with one step for each poll. A wait for something that takes time rather than
  /// steps then leaves the processor to others.
  bool slowly_until(const std::function<bool()>& condition) {
    return eventually([&] { return condition() || (read_line() && condition()); });
  }

  /// Reads all the steps that the driver has reported so far.
  void catch_up() {
    while (read_line()) {
    }
  }

  /// The step that was read last, which goes back when the job does, and the highest so far.
  int64_t step() const { return step_; }
  int64_t furthest_step() const { return furthest_step_; }

 private:
  bool read_line() {
    std::string line;
    for (char c = 0; ::read(pipe_.get(), &c, 1) == 1 && c != '\n';) line += c;
    if (!line.empty()) step_ = std::stoll(line.substr(line.find(':') + 1));
    furthest_step_ = std::max(furthest_step_, step_);
    return !line.empty();
  }

  Descriptor pipe_;
  int64_t step_ = 0;
  int64_t furthest_step_ = 0;
};

}  // namespace troupe::test
