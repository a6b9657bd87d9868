#include "transfer/watchdog.hpp"

#include <gtest/gtest.h>

namespace troupe::test {
namespace {

using pipeline::Watchdog;
using News = std::map<int, uint64_t>;

/// With a patience of 10 s, after one exchange with each of the peers 1 and 2.
struct WatchdogTest : testing::Test {
  WatchdogTest() {
    const Event done;
    done.complete();
    watchdog.add(1, {.peers = {1, 2}, .done = done});
    watchdog.take_news();
  }

  Watchdog watchdog{10};
};

TEST_F(WatchdogTest, TimeRunsOnlyOnceEveryEndHasStarted) {
  const Watchdog::Exchange exchange{.peers = {1, 2}, .ready = Event()};
  watchdog.add(1, exchange);
  watchdog.hear(1, 2);
  EXPECT_EQ(watchdog.take_news(), News());
  EXPECT_FALSE(watchdog.find_stall(0) || watchdog.find_stall(1000)) << "this stage still computes";
  exchange.ready->complete();
  EXPECT_EQ(watchdog.take_news(), (News{{1, 2}, {2, 2}}));
  EXPECT_FALSE(watchdog.find_stall(1000) || watchdog.find_stall(2000)) << "peer 2 still computes";
  watchdog.hear(2, 2);
  EXPECT_FALSE(watchdog.find_stall(2000) || watchdog.find_stall(2030));
  EXPECT_TRUE(watchdog.find_stall(2031));
  EXPECT_FALSE(watchdog.find_stall(3000)) << "it is reported once";
}

TEST_F(WatchdogTest, EachExchangeHasItsOwnTimeAndALargeOneHasMore) {
  const Watchdog::Exchange first{.peers = {1}};
  watchdog.add(1, first);
  watchdog.add(1, {.peers = {2}, .bytes = 100'000'000});
  for (const int peer : {1, 2}) watchdog.hear(peer, 2);
  EXPECT_FALSE(watchdog.find_stall(0));
  first.done.complete();
  EXPECT_FALSE(watchdog.find_stall(29) || watchdog.find_stall(69));
  EXPECT_EQ(watchdog.find_stall(70).value().peer, 2);
}

TEST_F(WatchdogTest, ANewEpochForgetsTheOldAndGivesTimeToConnect) {
  watchdog.add(1, {.peers = {1}});
  watchdog.forget_before(2);
  watchdog.add(1, {.peers = {1}});
  EXPECT_EQ(watchdog.take_news(), News());
  watchdog.add(2, {.peers = {1}});
  EXPECT_EQ(watchdog.take_news(), (News{{1, 1}}));
  watchdog.hear(1, 1);
  EXPECT_FALSE(watchdog.find_stall(0) || watchdog.find_stall(120));
  EXPECT_TRUE(watchdog.find_stall(121));
}

}  // namespace
}  // namespace troupe::test
