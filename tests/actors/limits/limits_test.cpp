#include <csignal>
#include <fstream>
#include <thread>

#include <gmock/gmock.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include "troupe/actors/node.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

/// Lets this process start only `count` more threads, also as root, whom `ulimit -u` does not bind.
/// Each stack is made so large that the address space runs out while memory is still plentiful.
void allow_threads(int count) {
  constexpr uint64_t stack_bytes = uint64_t{2} << 30;
  pthread_attr_t defaults;
  ::pthread_attr_init(&defaults);
  ::pthread_attr_setstacksize(&defaults, stack_bytes);
  ::pthread_setattr_default_np(&defaults);
  uint64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  const uint64_t bytes = pages * ::getpagesize() + count * stack_bytes + stack_bytes * 3 / 4;
  const rlimit limit{bytes, bytes};
  ::setrlimit(RLIMIT_AS, &limit);
}

constexpr int threw = 10;
constexpr int computed = 11;

/// Takes 5 threads for the node, 1 for its listener and 3 for the stream.
[[noreturn]] void compute_with(int allowed_threads) {
  ::alarm(120);
  allow_threads(allowed_threads);
  try {
    Node node;
    node.listen({});
    const StreamPtr stream = node.new_stream(3);
    stream->enqueue([] { exp(ones({1 << 20})); });
    stream->synchronize();
  } catch (const Error& error) {
    fmt::print(stderr, "{}\n", error.what());
    std::_Exit(threw);
  }
  std::_Exit(computed);
}

class Limits : public testing::Test {
 protected:
  void SetUp() override {
#ifdef __SANITIZE_ADDRESS__
    GTEST_SKIP() << "the sanitizer cannot run within a limit on address space";
#endif
    GTEST_FLAG_SET(death_test_style, "threadsafe");
  }
};

TEST_F(Limits, EachMissingThreadIsAnErrorAndTheNodeStillEnds) {
  for (int allowed = 0; allowed < 9; ++allowed) {
    EXPECT_EXIT(compute_with(allowed), testing::ExitedWithCode(threw),
                "cannot start a thread.*ulimit -v.*ulimit -u")
        << allowed;
  }
  EXPECT_EXIT(compute_with(9), testing::ExitedWithCode(computed), "");
}

void throw_in_a_thread(const auto& error) {
  const Node node;
  std::thread([&] { throw error; }).join();
}

TEST_F(Limits, UncaughtShortageIsReportedAndAnyOtherErrorStillAborts) {
  EXPECT_EXIT(throw_in_a_thread(std::bad_alloc()), testing::ExitedWithCode(1), "out of memory");
  EXPECT_EXIT(throw_in_a_thread(Error("a bug")), testing::KilledBySignal(SIGABRT), "a bug");
}

}  // namespace
}  // namespace troupe::test
