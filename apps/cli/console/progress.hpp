#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

namespace troupe::cli {

using Seconds = std::chrono::duration<double>;

/// As "45s", "3m07s" or "2h05m".
std::string format_duration(Seconds duration);

/// As "1 step" or "2 steps".
std::string count_of(int64_t count, const char* one, const char* several);

/// A line on standard error.
void say(const std::string& line);

/// `text` with a ? for each control character but tab and newline, so that it cannot steer a
/// terminal.
std::string without_controls(std::string text);

/// Shows on standard error how training goes: one line that is rewritten on a terminal, and
/// otherwise a plain line now and then.
class Progress {
 public:
  Progress(int64_t steps, std::optional<Seconds> time_limit, const char* unit = "step");
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { erase(); }

  void step(int64_t step, std::optional<double> loss, int64_t tokens, Seconds took,
            Seconds elapsed);
  /// Prints a permanent line, which later progress does not overwrite.
  void note(const std::string& line);

 private:
  std::string status(int64_t step, Seconds elapsed) const;
  void erase();

  /// The steps since the last permanent line of progress.
  struct Window {
    int64_t steps = 0;
    double losses = 0;
    int64_t tokens = 0;
    Seconds time{};
    bool has_loss = false;
  };

  int64_t steps_;
  std::optional<Seconds> time_limit_;
  const char* unit_;
  bool on_terminal_;
  bool line_is_open_ = false;
  Window window_;
  Seconds last_drawn_{};
};

}  // namespace troupe::cli
