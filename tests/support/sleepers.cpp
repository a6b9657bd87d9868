#include "support/sleepers.hpp"

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <functional>
#include <thread>

#include <unistd.h>

#include "troupe/tensor/error.hpp"

namespace troupe::test {
namespace {

/// False too for a thread that has ended.
bool is_awake(pid_t thread) {
  std::string status;
  std::getline(std::ifstream(fmt::format("/proc/{0}/task/{0}/stat", thread)), status);
  return status.find(") R") != std::string::npos || status.find(") D") != std::string::npos;
}

bool has_awake_thread(pid_t process) {
  std::error_code gone;
  for (const auto& entry :
       std::filesystem::directory_iterator(fmt::format("/proc/{}/task", process), gone)) {
    const pid_t thread = std::stoi(entry.path().filename());
    if (thread != ::gettid() && is_awake(thread)) return true;
  }
  return false;
}

void wait_while(const std::function<bool()>& is_busy) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(2);
  while (is_busy()) {
    if (std::chrono::steady_clock::now() > deadline) throw Error("a thread never comes to rest");
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace

void await_asleep(pid_t thread) {
  wait_while([&] { return is_awake(thread); });
}

void await_all_asleep(const std::vector<pid_t>& processes) {
  wait_while([&] { return std::ranges::any_of(processes, has_awake_thread); });
}

}  // namespace troupe::test
