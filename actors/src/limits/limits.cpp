#include "limits/limits.hpp"

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <latch>
#include <optional>
#include <system_error>
#include <thread>
#include <vector>

#include <malloc.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "troupe/actors/threads.hpp"
#include "troupe/tensor/error.hpp"

namespace troupe::actors {
namespace {

enum class Shortage : uint8_t { none, memory, threads };

std::optional<uint64_t> address_space_mib() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return std::nullopt;
  return limit.rlim_cur >> 20;
}

bool address_space_is_full() {
  constexpr size_t bytes = 4 << 20;
  void* probe = ::mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return probe == MAP_FAILED || ::munmap(probe, bytes) != 0;
}

Shortage current_shortage() try {
  if (std::current_exception()) throw;
  return Shortage::none;
} catch (const std::bad_alloc&) {
  return Shortage::memory;
} catch (const std::system_error& error) {
  // `std::thread` gives this code whether it lacks a stack or a task.
  return error.code() == std::errc::resource_unavailable_try_again ? Shortage::threads
                                                                   : Shortage::none;
} catch (...) {
  return Shortage::none;
}

/// The text fits the buffer's inline storage, so this allocates nothing.
fmt::memory_buffer describe(Shortage shortage) {
  fmt::memory_buffer text;
  const fmt::appender out(text);
  const bool threads = shortage == Shortage::threads;
  fmt::format_to(out, "{}", threads ? "cannot start a thread; raise " : "out of memory");
  if (const auto mib = address_space_mib()) {
    fmt::format_to(out, "{}the limit of {} MiB on address space (ulimit -v){}",
                   threads ? "" : "; raise ", *mib, threads ? ", or " : "");
  }
  if (threads) fmt::format_to(out, "the limit on threads (ulimit -u, or the cgroup's pids.max)");
  return text;
}

[[noreturn]] void exit_for(Shortage shortage) {
  fmt::memory_buffer line;
  const fmt::memory_buffer text = describe(shortage);
  fmt::format_to(fmt::appender(line), "{}: {}\n", program_invocation_short_name,
                 std::string_view(text.data(), text.size()));
  [[maybe_unused]] const ssize_t written = ::write(STDERR_FILENO, line.data(), line.size());
  std::_Exit(1);  // Other threads still use what static destructors would destroy.
}

/// A full address space shows as a bad access where a stack cannot grow, or a library does not
/// check an allocation.
void on_bad_access(int number) {
  if (address_space_is_full()) exit_for(Shortage::memory);
  static_cast<void>(std::signal(number, SIG_DFL));
  static_cast<void>(std::raise(number));
}

void adapt_to_address_space(uint64_t mib) {
  // glibc reserves 64 MiB for each thread's arena. This leaves the arenas a sixteenth at most.
  if (std::getenv("MALLOC_ARENA_MAX") == nullptr) {
    ::mallopt(M_ARENA_MAX, static_cast<int>(std::clamp<uint64_t>(mib / 64 / 16, 1, 64)));
  }
  struct sigaction present{};
  if (::sigaction(SIGSEGV, nullptr, &present) == 0 && present.sa_handler == SIG_DFL) {
    static_cast<void>(std::signal(SIGSEGV, on_bad_access));
  }
}

}  // namespace

void adapt_to_limits() {
  static const std::terminate_handler previous = [] {
    if (const auto mib = address_space_mib()) adapt_to_address_space(*mib);
    return std::set_terminate([] {
      exit_if_out_of_resources();
      // Some libraries report a failed allocation with an exception type of their own.
      if (address_space_is_full()) exit_for(Shortage::memory);
      previous();
    });
  }();
}

void require_threads(int count) {
  std::vector<pid_t> ids(count);
  {
    std::latch all_tried(1);
    std::vector<std::jthread> threads;
    try {
      for (pid_t& id : ids) {
        threads.emplace_back([&] {
          id = ::gettid();
          all_tried.wait();
        });
      }
      // Threads that left no memory would only move the failure into OpenSSL or CAF.
      if (address_space_is_full()) throw std::bad_alloc();
    } catch (...) {
      all_tried.count_down();
      throw Error(current_error_with_limits());
    }
    all_tried.count_down();
  }
  // The kernel counts a thread against the limit for a moment after it has been joined.
  for (const pid_t id : ids) {
    while (::tgkill(::getpid(), id, 0) == 0) std::this_thread::yield();
  }
}

std::string current_error_with_limits() {
  const Shortage shortage = current_shortage();
  return shortage == Shortage::none ? current_error() : fmt::to_string(describe(shortage));
}

void exit_if_out_of_resources() {
  if (const Shortage shortage = current_shortage(); shortage != Shortage::none) exit_for(shortage);
}

}  // namespace troupe::actors

void troupe::detail::spawn_with_thread(const std::function<void()>& spawn) {
  actors::require_threads(1);
  try {
    spawn();
  } catch (...) {
    actors::exit_if_out_of_resources();  // Another thread has taken the room since.
    throw;
  }
}
