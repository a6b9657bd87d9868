#pragma once

#include <string>

#include "troupe/tensor/error.hpp"

namespace troupe {

/// The work has stopped in good order, because of a signal. Programs exit with 128 plus its number.
class Interrupted : public Error {
 public:
  Interrupted(int signal, const std::string& message) : Error(message), signal_(signal) {}
  int signal() const { return signal_; }

 private:
  int signal_;
};

namespace detail {

/// While any such object exists, SIGINT, SIGTERM, SIGHUP and SIGUSR1 are only noted and SIGPIPE
/// does nothing, unless the program ignores or handles them itself. A second SIGINT or SIGTERM, a
/// second or more later, ends the process at once. So does a signal that nobody has taken when the
/// last such object is destroyed, unless an exception destroys it.
class [[nodiscard]] DeferInterrupts {
 public:
  DeferInterrupts();
  DeferInterrupts(const DeferInterrupts&) = delete;
  DeferInterrupts& operator=(const DeferInterrupts&) = delete;
  ~DeferInterrupts();

  /// The signal that has come since the last call, or 0.
  static int take();
  /// Likewise, but leaves the signal to be taken.
  static int pending();
};

}  // namespace detail
}  // namespace troupe
