#include "nccl_network.hpp"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <mutex>

#include "troupe/tensor/backend.hpp"

namespace troupe::gpu {
namespace {

bool may_leave_host() {
  const char* text = std::getenv("TROUPE_NCCL_BETWEEN_HOSTS");
  const std::string_view value = text != nullptr ? text : "";
  if (value.empty() || value == "0" || value == "1") return value == "1";
  throw InputError("TROUPE_NCCL_BETWEEN_HOSTS is '{}', but must be 0 or 1", printable(value));
}

}  // namespace

// These override what the cluster's administrator has set for other programs.
void confine_nccl() {
  static std::once_flag once;
  std::call_once(once, [] {
    if (may_leave_host()) return;
    ::setenv("NCCL_SOCKET_IFNAME", "=lo", 1);
    ::setenv("NCCL_NET", "Socket", 1);
    ::setenv("NCCL_OOB_NET_ENABLE", "0", 1);
    ::setenv("NCCL_RAS_ENABLE", "0", 1);
    ::unsetenv("NCCL_COMM_ID");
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
