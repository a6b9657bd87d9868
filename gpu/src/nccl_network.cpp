#include "nccl_network.hpp"

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <vector>

#include <unistd.h>

#include "troupe/tensor/backend.hpp"

namespace troupe::gpu {
namespace {

bool may_leave_host() {
  const char* text = std::getenv("TROUPE_NCCL_BETWEEN_HOSTS");
  const std::string_view value = text != nullptr ? text : "";
  if (value.empty() || value == "0" || value == "1") return value == "1";
  throw InputError("TROUPE_NCCL_BETWEEN_HOSTS is '{}', but must be 0 or 1", printable(value));
}

/// Sets variables, or removes those without a value. `setenv` would free the array that another
/// thread's `getenv` is reading, so this publishes a new array and leaves the old one be.
void override_environment(const std::map<std::string_view, std::string_view>& variables) {
  static auto* const entries = new std::vector<char*>;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!variables.contains({*entry, std::strcspn(*entry, "=")})) entries->push_back(*entry);
  }
  for (const auto& [name, value] : variables) {
    if (!value.empty()) entries->push_back(::strdup(fmt::format("{}={}", name, value).c_str()));
  }
  entries->push_back(nullptr);
  std::atomic_ref(environ).store(entries->data());
}

}  // namespace

// These override what the cluster's administrator has set for other programs.
void confine_nccl() {
  static std::once_flag once;
  std::call_once(once, [] {
    if (may_leave_host()) return;
    override_environment({{"NCCL_SOCKET_IFNAME", "=lo"},
                          {"NCCL_NET", "Socket"},
                          {"NCCL_OOB_NET_ENABLE", "0"},
                          {"NCCL_RAS_ENABLE", "0"},
                          {"NCCL_COMM_ID", ""}});
  });
}

// Two processes share a loopback if they have one kernel and one network namespace.
std::string nccl_domain() {
  if (may_leave_host()) return DeviceInfo::any_host;
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return boot + std::filesystem::read_symlink("/proc/self/ns/net").string();
}

}  // namespace troupe::gpu
