// A job between hosts whose packets are dropped for a while.

#include <gmock/gmock.h>

#include "training_job.hpp"

namespace troupe::test {
namespace {

using CutLink = TrainingJob;

TEST_F(CutLink, NodeThatIsCutOffIsLeftBehindAndThenTakenBack) {
  begin_job({.nodes = {"one", "two"}});
  cut({"two"}, {"one", "desk"});
  await("a rollback", [&] { return said("going on from step") > 0; });
  advance(40);
  EXPECT_THAT(hosts_at_work(), testing::ElementsAre("one"));

  mend_all();
  await("the node's return", [&] { return said("node 10.0.0.2:7001 is back") > 0; });
  advance(40);
  EXPECT_THAT(hosts_at_work(), testing::UnorderedElementsAre("one", "two"));
  expect_undisturbed_end();
}

TEST_F(CutLink, JobEndsThoughTwoNodesNeverReachEachOtherAgain) {
  begin_job({.nodes = {"one", "two"}, .steps = 160});
  cut({"one"}, {"two"});
  expect_undisturbed_end();
  EXPECT_GT(said("going on from step"), 0) << driver().err();
}

}  // namespace
}  // namespace troupe::test
