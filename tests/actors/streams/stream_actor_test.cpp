#include <thread>

#include "harness/harness.hpp"
#include "support/expect.hpp"
#include "troupe/actors/node.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

TEST(StreamActor, RunsJobsInOrderOnItsOwnThreadWithItsBudget) {
  Node node;
  const StreamPtr stream = node.new_stream(3);
  EXPECT_FALSE(stream->device().is_cuda());
  std::vector<int> order;
  for (int i = 0; i < 100; ++i) stream->enqueue([&order, i] { order.push_back(i); });
  stream->enqueue([&, caller = std::this_thread::get_id()] {
    EXPECT_NE(std::this_thread::get_id(), caller);
    EXPECT_EQ(thread_budget(), 3);
    EXPECT_EQ(current_stream().get(), stream.get());
    EXPECT_EQ(sum(ones({5})).item(), 5) << "its own kernels run at once";
  });
  stream->synchronize();
  EXPECT_EQ(order.size(), 100);
  EXPECT_TRUE(std::ranges::is_sorted(order));
}

TEST(StreamActor, WaitHoldsBackTheStreamButNotTheCaller) {
  Node node;
  const Tensor x = zeros({1});
  const UseStream stream(node.new_stream());
  const Event gate;
  current_stream()->wait(gate);
  x += 1;
  const Event done = current_stream()->record();
  node.new_stream()->synchronize();
  EXPECT_FALSE(done.is_complete());
  gate.complete();
  EXPECT_EQ(x.item(), 1);
}

TEST(StreamActor, FailureSkipsLaterJobsUntilItIsReported) {
  Node node;
  const StreamPtr stream = node.new_stream();
  int ran = 0;
  stream->enqueue([] { throw Error("broken"); });
  stream->enqueue([&] { ++ran; });
  EXPECT_ERROR(stream->synchronize(), Error, "broken");
  stream->enqueue([&] { ran += 10; });
  stream->synchronize();
  EXPECT_EQ(ran, 10);
}

TEST(StreamActor, DroppedStreamFinishesItsQueue) {
  Node node;
  const Event gate;
  StreamPtr stream = node.new_stream();
  stream->wait(gate);
  const Event done = std::exchange(stream, nullptr)->record();
  gate.complete();
  EXPECT_NO_THROW(done.wait());
}

TEST(StreamActor, NobodyWaitsInVainOnceTheNodeHasEnded) {
  std::optional<Node> node(std::in_place);
  const StreamPtr stream = node->new_stream();
  stream->wait(Event());
  const Event never = stream->record();
  node.reset();
  EXPECT_ERROR(never.wait(), Error, "has ended");
  EXPECT_ERROR(stream->synchronize(), Error, "has ended");
}

}  // namespace
}  // namespace troupe::test
