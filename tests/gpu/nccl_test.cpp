// Against the real NCCL, which listens for a communicator's ranks even where there is no GPU.

#include <cstdlib>
#include <cstring>

#include <gtest/gtest.h>
#include <nccl.h>
#include <netinet/in.h>
#include <unistd.h>

#include "nccl_network.hpp"
#include "support/expect.hpp"

namespace troupe::test {
namespace {

TEST(RealNccl, ListensOnLoopbackWhateverInterfaceTheEnvironmentNames) {
  ::unsetenv("TROUPE_NCCL_BETWEEN_HOSTS");
  ::setenv("NCCL_SOCKET_IFNAME", "=absent0", 1);
  ::setenv("NCCL_SOCKET_FAMILY", "AF_INET", 1);
  gpu::confine_nccl();
  ncclUniqueId id{};
  ASSERT_EQ(ncclGetUniqueId(&id), ncclSuccess);
  sockaddr_in address{};  // An id is eight random bytes, and then the address that it listens on.
  std::memcpy(&address, id.internal + 8, sizeof address);
  EXPECT_EQ(address.sin_family, AF_INET);
  EXPECT_EQ(ntohl(address.sin_addr.s_addr), INADDR_LOOPBACK);
}

// Another thread may be in the middle of a `getenv`.
TEST(RealNccl, IsConfinedWithoutTouchingTheEnvironmentThatOthersRead) {
  ::unsetenv("TROUPE_NCCL_BETWEEN_HOSTS");
  ::setenv("NCCL_COMM_ID", "127.0.0.1:1", 1);
  ::setenv("NCCL_NETWORK_OF_OURS", "kept", 1);
  char** const array = environ;
  std::vector<char*> entries;
  for (char** entry = array; *entry != nullptr; ++entry) entries.push_back(*entry);
  gpu::confine_nccl();
  EXPECT_TRUE(std::equal(entries.begin(), entries.end(), array));
  EXPECT_EQ(std::getenv("NCCL_COMM_ID"), nullptr);
  EXPECT_STREQ(std::getenv("NCCL_NET"), "Socket");
  EXPECT_STREQ(std::getenv("NCCL_NETWORK_OF_OURS"), "kept");
}

TEST(RealNccl, LeavesItsHostOnlyForAClearYes) {
  ::setenv("TROUPE_NCCL_BETWEEN_HOSTS", "0", 1);
  const std::string own = gpu::nccl_domain();
  ::setenv("TROUPE_NCCL_BETWEEN_HOSTS", "1", 1);
  EXPECT_NE(gpu::nccl_domain(), own);
  ::setenv("TROUPE_NCCL_BETWEEN_HOSTS", "false", 1);
  EXPECT_ERROR(gpu::nccl_domain(), InputError, "must be 0 or 1");
}

}  // namespace
}  // namespace troupe::test
