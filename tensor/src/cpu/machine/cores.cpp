#include "cpu/machine/cores.hpp"

#include <algorithm>
#include <climits>
#include <fstream>
#include <numeric>
#include <set>

#include <fmt/format.h>
#include <sched.h>
#include <unistd.h>

#include "cpu/machine/control_groups.hpp"
#include "troupe/tensor/cores.hpp"

namespace troupe {
namespace {

/// The whole cores that a group's quota of time amounts to. More threads would all be stopped in
/// turn.
int64_t quota_of(const cpu::ControlGroup& group) {
  int64_t quota = 0;
  int64_t period = 0;
  if (group.is_v2) {
    std::ifstream(group.folder / "cpu.max") >> quota >> period;
  } else {
    quota = cpu::number_in(group.folder / "cpu.cfs_quota_us").value_or(0);
    period = cpu::number_in(group.folder / "cpu.cfs_period_us").value_or(0);
  }
  return quota > 0 && period > 0 ? quota / period : INT_MAX;
}

}  // namespace

int cpu::cores_among(const std::filesystem::path& root, const std::vector<int>& allowed) {
  // The hardware threads of a core share its multipliers. A core is known by its first thread.
  std::set<int64_t> distinct;
  for (const int processor : allowed) {
    const auto topology = root / fmt::format("sys/devices/system/cpu/cpu{}/topology", processor);
    distinct.insert(number_in(topology / "thread_siblings_list").value_or(processor));
  }
  int64_t cores = std::ssize(distinct);
  for (const ControlGroup& group : control_groups(root, "cpu")) {
    cores = std::min(cores, quota_of(group));
  }
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

int available_cores() {
  cpu_set_t mask;
  if (::sched_getaffinity(0, sizeof mask, &mask) != 0) return 1;
  std::vector<int> allowed;
  for (int processor = 0; processor < CPU_SETSIZE; ++processor) {
    if (CPU_ISSET(processor, &mask)) allowed.push_back(processor);
  }
  return cpu::cores_among("/", allowed);
}

int machine_cores() {
  std::vector<int> all(std::max(::sysconf(_SC_NPROCESSORS_ONLN), 1L));
  std::iota(all.begin(), all.end(), 0);
  return cpu::cores_among("/", all);
}

}  // namespace troupe
