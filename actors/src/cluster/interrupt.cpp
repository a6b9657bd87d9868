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
std::atomic<std::chrono::steady_clock::time_point> first_demand;
std::atomic<std::chrono::steady_clock::time_point> last_signal;
std::mutex deferrals_mutex;
int deferrals = 0;

// A scheduler's warning by SIGUSR1 is followed by its SIGTERM, and a hang-up may come twice.
// Neither is a user who insists.
void note_signal(int number) {
  const bool is_demand = number == SIGINT || number == SIGTERM;
  const auto now = std::chrono::steady_clock::now();
  if (now - last_signal.exchange(now) >= echo_of_a_signal) noted_signal = number;
  if (std::chrono::steady_clock::time_point first;
      is_demand && !first_demand.compare_exchange_strong(first, now) &&
      now - first >= echo_of_a_signal) {
    std::signal(number, SIG_DFL);
    std::raise(number);
  }
}

// Ctrl-C also ends the `tee` that this process writes to.
void overlook_signal(int /*number*/) {}

const std::array<std::pair<int, SignalHandler>, 5> deferring_handlers{{{SIGINT, note_signal},
                                                                       {SIGTERM, note_signal},
                                                                       {SIGHUP, note_signal},
                                                                       {SIGUSR1, note_signal},
                                                                       {SIGPIPE, overlook_signal}}};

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
  last_signal = first_demand = std::chrono::steady_clock::time_point();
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

int DeferInterrupts::pending() { return noted_signal; }

}  // namespace troupe::detail
