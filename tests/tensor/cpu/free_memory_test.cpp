#include "cpu/free_memory.hpp"

#include <gtest/gtest.h>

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

}  // namespace
}  // namespace troupe::test
