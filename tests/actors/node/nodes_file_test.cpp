#include "cluster/nodes_file.hpp"

#include <gmock/gmock.h>

#include "support/expect.hpp"
#include "support/files.hpp"

namespace troupe::test {
namespace {

std::vector<HostPort> nodes_in(const std::string& bytes) {
  const TempDir folder;
  write_file(folder / "nodes", bytes);
  return read_nodes_file(folder / "nodes");
}

TEST(NodesFile, ReadsTheSameHoweverItWasSaved) {
  const std::string plain = "lab3:7001\n[::1]:7002\n";
  std::string wide = "\xff\xfe";
  for (const char c : plain) wide += {c, '\0'};
  for (const std::string& bytes : std::vector<std::string>{
           plain, wide, "\xef\xbb\xbflab3:7001\r\n[::1]:7002", "lab3:7001\r[::1]:7002\r",
           "# caf\xe9\n\n\tlab3:7001\xc2\xa0 # fast\n[::1]:7002\nlab3:7001\n"}) {
    EXPECT_THAT(nodes_in(bytes),
                testing::ElementsAre(HostPort{"lab3", 7001}, HostPort{"::1", 7002}));
  }
  EXPECT_THAT(nodes_in("# none yet\n"), testing::IsEmpty());
}

TEST(NodesFile, NamesTheLineOfAMistake) {
  for (const std::string line :
       {"lab3", "lab3:0", "lab3:70001", "a:1,b:2", "a:1 b:2", "tcp://a:1"}) {
    EXPECT_ERROR(nodes_in("lab1:7001\n" + line), InputError, "nodes:2: ") << line;
  }
  EXPECT_ERROR(nodes_in(std::string("a\0:\0001\0", 6)), InputError, "without a byte-order mark");
  EXPECT_ERROR(nodes_in(std::string(2 << 20, '#')), InputError, "may have 1 MiB");
}

}  // namespace
}  // namespace troupe::test
