#include "troupe/actors/interrupt.hpp"

#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <exception>
#include <mutex>

namespace troupe::detail {
namespace {

using SignalHandler = void (*)(int);

// `timeout` and its like send one request twice: to the process, and then to its group.
constexpr std::chrono::seconds echo_of_a_signal(1);

std::atomic<int> noted_signal = 0;
std::atomic<std::chrono::steady_clock::time_point> first_noted;
std::mutex deferrals_mutex;
int deferrals = 0;

void note_signal(int number) {
  const auto now = std::chrono::steady_clock::now();
  if (std::chrono::steady_clock::time_point first;
      first_noted.compare_exchange_strong(first, now)) {
    noted_signal = number;
  } else if (now - first >= echo_of_a_signal) {
    std::signal(number, SIG_DFL);
    std::raise(number);
  }
}

// Ctrl-C also ends the `tee` that this process writes to.
void overlook_signal(int /*number*/) {}

const std::array<std::pair<int, SignalHandler>, 3> deferring_handlers{
    {{SIGINT, note_signal}, {SIGTERM, note_signal}, {SIGPIPE, overlook_signal}}};

void exchange_handler(int number, SignalHandler expected, SignalHandler wanted) {
  struct sigaction action{};
  if (::sigaction(number, nullptr, &action) != 0 || action.sa_handler != expected) return;
  action.sa_handler = wanted;
  action.sa_flags = SA_RESTART;
  ::sigaction(number, &action, nullptr);
}

}  // namespace

DeferInterrupts::DeferInterrupts() {
  const std::scoped_lock lock(deferrals_mutex);
  if (deferrals++ > 0) return;
  first_noted = std::chrono::steady_clock::time_point();
  for (const auto& [number, handler] : deferring_handlers)
    exchange_handler(number, SIG_DFL, handler);
}

DeferInterrupts::~DeferInterrupts() {
  const std::scoped_lock lock(deferrals_mutex);
  if (--deferrals > 0) return;
  for (const auto& [number, handler] : deferring_handlers)
    exchange_handler(number, handler, SIG_DFL);
  if (const int number = take(); number != 0 && std::uncaught_exceptions() == 0) std::raise(number);
}

int DeferInterrupts::take() { return noted_signal.exchange(0); }

}  // namespace troupe::detail
