#include "console/progress.hpp"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <utility>

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "troupe/actors/terminal.hpp"

namespace troupe::cli {
namespace {

using namespace std::chrono_literals;

/// The usable width of the terminal. A line that wraps could not be erased again.
size_t columns() {
  winsize size{};
  return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col - 1 : 79;
}

}  // namespace

std::string format_duration(Seconds duration) {
  const int64_t seconds = std::llround(std::clamp(duration.count(), 0.0, 1e12));
  if (seconds < 60) return fmt::format("{}s", seconds);
  if (seconds < 3600) return fmt::format("{}m{:02}s", seconds / 60, seconds % 60);
  return fmt::format("{}h{:02}m", seconds / 3600, seconds / 60 % 60);
}

std::string count_of(int64_t count, const char* one, const char* several) {
  return fmt::format("{} {}", count, count == 1 ? one : several);
}

void say(const std::string& line) { std::fputs((line + "\n").c_str(), stderr); }

std::string without_controls(std::string text) {
  for (uint8_t previous = 0; char& c : text) {
    const auto byte = static_cast<uint8_t>(c);
    // U+0080 to U+009F are controls too.
    const bool is_high_control = std::exchange(previous, byte) == 0xC2 && byte <= 0x9F;
    if ((byte < ' ' && c != '\n' && c != '\t') || byte == 0x7F || is_high_control) c = '?';
  }
  return text;
}

Progress::Progress(int64_t steps, std::optional<Seconds> time_limit, const char* unit)
    : steps_(steps), time_limit_(time_limit), unit_(unit), on_terminal_(can_redraw()) {}

void Progress::step(int64_t step, std::optional<double> loss, int64_t tokens, Seconds took,
                    Seconds elapsed) {
  window_ = {window_.steps + 1, window_.losses + loss.value_or(0), window_.tokens + tokens,
             window_.time + took, loss.has_value()};
  // Permanent lines come more rarely as the run goes on, so that a long run does not flood a log.
  const Seconds interval = std::clamp<Seconds>(elapsed / 10, 3s, 10min);
  const bool is_last = step == steps_ || (time_limit_ && elapsed >= *time_limit_);
  if (step == 1 || is_last || window_.time >= interval) {
    note(status(step, elapsed));
    window_ = {};
  } else if (on_terminal_ && elapsed - last_drawn_ >= 100ms) {
    erase();
    std::fputs(status(step, elapsed).substr(0, columns()).c_str(), stderr);
    line_is_open_ = true;
    last_drawn_ = elapsed;
  }
}

void Progress::note(const std::string& line) {
  erase();
  say(line);
}

std::string Progress::status(int64_t step, Seconds elapsed) const {
  const auto count = static_cast<double>(window_.steps);
  const Seconds per_step = window_.time / count;
  Seconds left = per_step * static_cast<double>(steps_ - step);
  if (time_limit_) left = std::min(left, *time_limit_ - elapsed);
  return fmt::format("{} {}{}{}  {:.0f} tokens/s  {} left", unit_, step,
                     steps_ == INT64_MAX ? "" : fmt::format("/{}", steps_),
                     window_.has_loss ? fmt::format("  loss {:.4f}", window_.losses / count) : "",
                     static_cast<double>(window_.tokens) / window_.time.count(),
                     format_duration(left));
}

void Progress::erase() {
  if (std::exchange(line_is_open_, false)) std::fputs("\r\x1b[K", stderr);
}

}  // namespace troupe::cli
