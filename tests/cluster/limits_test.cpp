#include <gmock/gmock.h>

#include "programs.hpp"

namespace troupe::test {
namespace {

/// Trains in two local nodes after `ulimits`, and returns whether that worked. A failure must be an
/// error that matches `cause`.
bool trains_after(const std::string& ulimits, const char* cause) {
  SCOPED_TRACE(ulimits);
  Process job(
      "/bin/sh",
      {"-c", fmt::format("{}; exec \"$0\" train {} --steps 2 --stages 2", ulimits, tiny_steps),
       programs_folder() / "troupe"});
  const int status = job.wait();
  EXPECT_THAT(job.err(), testing::Not(testing::ContainsRegex("terminate called|by signal")));
  if (status == 0) return true;
  EXPECT_EQ(status, 1);
  EXPECT_THAT(job.err(), testing::ContainsRegex(cause));
  return false;
}

class Ulimit : public testing::Test {
 protected:
  void SetUp() override {
#ifdef __SANITIZE_ADDRESS__
    GTEST_SKIP() << "the sanitizer cannot run within a limit on address space";
#endif
  }
};

TEST_F(Ulimit, TooLittleAddressSpaceIsNamed) {
  int mib = 175;
  while (!trains_after(fmt::format("ulimit -v {}", mib << 10), "ulimit -v|out of memory")) {
    ASSERT_LT(mib += 25, 2000);
  }
}

// With stacks of 1 GiB, each further GiB allows each process one more thread.
TEST_F(Ulimit, TooFewThreadsAreNamed) {
  int gib = 0;
  while (
      !trains_after(fmt::format("ulimit -s {}; ulimit -v {}", 1 << 20, (gib << 20) + (900 << 10)),
                    "cannot start a thread")) {
    ASSERT_LT(++gib, 200);
  }
  EXPECT_GT(gib, 0);
}

}  // namespace
}  // namespace troupe::test
