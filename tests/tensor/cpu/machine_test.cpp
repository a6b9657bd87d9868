#include <fmt/format.h>
#include <gtest/gtest.h>

#include "cpu/machine/cores.hpp"
#include "cpu/machine/free_memory.hpp"
#include "support/files.hpp"

namespace troupe::test {
namespace {

TEST(FreeMemory, IsTheLeastOfTheMachinesAndEveryControlGroups) {
  const TempDir root;
  write_file(root / "proc/meminfo", "MemTotal: 99 kB\nMemAvailable:    10 kB\n");
  EXPECT_EQ(cpu::free_memory(root.path()), 10240);

  write_file(root / "proc/self/cgroup", "0::/pod/job\n");
  write_file(root / "sys/fs/cgroup/pod/job/memory.max", "max\n");
  EXPECT_EQ(cpu::free_memory(root.path()), 10240);

  write_file(root / "sys/fs/cgroup/pod/memory.max", "5000\n");
  write_file(root / "sys/fs/cgroup/pod/memory.current", "4000\n");
  write_file(root / "sys/fs/cgroup/pod/memory.stat", "anon 1\ninactive_file 300\nactive_file 20\n");
  EXPECT_EQ(cpu::free_memory(root.path()), 1320);

  write_file(root / "proc/self/cgroup", "5:cpu:/other\n4:memory:/docker/unseen\n");
  write_file(root / "sys/fs/cgroup/memory/memory.limit_in_bytes", "900\n");
  write_file(root / "sys/fs/cgroup/memory/memory.usage_in_bytes", "200\n");
  EXPECT_EQ(cpu::free_memory(root.path()), 700);
}

TEST(Cores, CountOncePerPairOfThreadsAndStayWithinEveryQuota) {
  const TempDir root;
  const std::vector<int> all{0, 1, 2, 3, 4, 5, 6, 7};
  EXPECT_EQ(cpu::cores_among(root.path(), all), 8);

  for (const int i : all) {
    write_file(root / fmt::format("sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", i),
               fmt::format("{},{}\n", i % 4, i % 4 + 4));
  }
  EXPECT_EQ(cpu::cores_among(root.path(), all), 4);
  EXPECT_EQ(cpu::cores_among(root.path(), {1, 2, 5}), 2);

  write_file(root / "proc/self/cgroup", "0::/pod/job\n");
  write_file(root / "sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
  EXPECT_EQ(cpu::cores_among(root.path(), all), 4);
  write_file(root / "sys/fs/cgroup/pod/cpu.max", "350000 100000\n");
  EXPECT_EQ(cpu::cores_among(root.path(), all), 3);

  write_file(root / "proc/self/cgroup", "6:cpuset:/\n5:cpu,cpuacct:/docker/unseen\n");
  write_file(root / "sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  write_file(root / "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(cpu::cores_among(root.path(), all), 4);
  write_file(root / "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  EXPECT_EQ(cpu::cores_among(root.path(), all), 1);
}

}  // namespace
}  // namespace troupe::test
