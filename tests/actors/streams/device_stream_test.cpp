// Streams, Copy and Wait where one side or both are on a GPU.

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <thread>

#include "streams/task_queue.hpp"
#include "support/devices.hpp"
#include "support/expect.hpp"
#include "troupe/actors/node.hpp"
#include "troupe/tensor/copy_wait.hpp"
#include "troupe/tensor/device_queue.hpp"
#include "troupe/tensor/graph.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

auto under(const StreamPtr& stream, const auto& work) {
  const UseStream use(stream);
  return work();
}

/// Holds up a stream's thread, if it has one, and then keeps its device busy.
void delay(const StreamPtr& stream) {
  if (!stream->runs_inline()) {
    stream->enqueue([] { std::this_thread::sleep_for(std::chrono::milliseconds(500)); });
  }
  if (stream->device().is_cpu()) return;
  const UseStream use(stream);
  const Tensor x = zeros({is_emulated() ? 8 : 4096, is_emulated() ? 8 : 4096}, stream->device());
  for (int i = 0; i < 50; ++i) matmul(x, x);
}

/// Ones, whose memory holds zeros until `stream` is through a delay.
Tensor delayed_ones(const StreamPtr& stream) {
  const UseStream use(stream);
  const Tensor x = zeros({100}, stream->device());
  stream->synchronize();
  delay(stream);
  return x.copy_(1);
}

void expect_value_and_gradient_pass(const StreamPtr& from, const StreamPtr& to) {
  const Tensor x = delayed_ones(from).requires_grad_();
  const Tensor y = wait(from, to, copy(from, to, {x}))[0];
  EXPECT_EQ(y.device(), to->device());
  EXPECT_EQ(under(to, [&] { return sum(y).item(); }), 100);
  under(to, [&] { norm(y).backward(); });
  EXPECT_EQ(x.grad().device(), from->device());
  EXPECT_NEAR(under(from, [&] { return sum(x.grad()).item(); }), 10, 1e-5);
}

TEST(DeviceStreams, ValuesAndGradientsPassBetweenTheCpuAndAGpu) {
  REQUIRE_CUDA(1);
  Node node;
  for (const StreamPtr& host : {default_stream(), node.new_stream()}) {
    for (const StreamPtr& gpu : {default_stream(cuda()), node.new_stream(1, cuda())}) {
      expect_value_and_gradient_pass(host, gpu);
      expect_value_and_gradient_pass(gpu, host);
    }
  }
}

TEST(DeviceStreams, ValuesAndGradientsPassBetweenStreamsOfOneGpu) {
  REQUIRE_CUDA(1);
  Node node;
  expect_value_and_gradient_pass(default_stream(cuda()), new_stream(cuda()));
  expect_value_and_gradient_pass(default_stream(cuda()), node.new_stream(1, cuda()));
  expect_value_and_gradient_pass(node.new_stream(1, cuda()), node.new_stream(1, cuda()));
}

TEST(DeviceStreams, ValuesAndGradientsPassBetweenTwoGpus) {
  REQUIRE_CUDA(2);
  Node node;
  expect_value_and_gradient_pass(default_stream(cuda(0)), default_stream(cuda(1)));
  expect_value_and_gradient_pass(node.new_stream(1, cuda(1)), node.new_stream(1, cuda(0)));
}

TEST(DeviceStreams, DroppedSourceIsNotReusedWhileItsCopyIsQueued) {
  REQUIRE_CUDA(1);
  const StreamPtr copier = new_stream(cuda());
  for (const bool as_view : {false, true}) {
    Tensor x = as_view ? ones({200}, cuda()).slice(0, 100) : ones({100}, cuda());
    wait_stream(copier, current_stream(cuda()));
    delay(copier);
    const Tensors copies = copy(copier, current_stream(cuda()), {std::exchange(x, {})});
    const Tensors newcomers{zeros({100}, cuda()), zeros({200}, cuda())};
    EXPECT_EQ(sum(wait(copier, current_stream(cuda()), copies)[0]).item(), 100);
  }
}

TEST(DeviceStreams, RecordStreamKeepsMemoryFromReuseWhileTheStreamIsHeld) {
  REQUIRE_CUDA(1);
  Node node;
  const StreamPtr user = node.new_stream(1, cuda());
  const Event gate;
  user->wait(gate);
  Tensor x = ones({100}, cuda());
  const std::byte* memory = x.raw_data();
  record_stream(std::exchange(x, {}), user);
  EXPECT_NE(empty({100}, cuda()).raw_data(), memory);
  gate.complete();
  user->synchronize();
}

/// Counts how often the host blocks on a device, or asks it.
class WatchedMarker final : public Marker {
 public:
  bool is_reached() const override { return ++questions, reached; }
  void synchronize() const override { ++questions; }

  std::atomic<bool> reached = false;
  mutable std::atomic<int> questions = 0;
};

TEST(Event, OnADeviceIsIssuedFirstAndCompleteOnlyWhenTheMarkerIsReached) {
  const auto marker = std::make_shared<WatchedMarker>();
  const Event event;
  event.complete_at(marker);
  event.issued().wait();
  EXPECT_EQ(marker->questions, 0);

  const Event called;
  event.then([called](const std::exception_ptr& error) { called.complete(error); });
  while (marker->questions < 2) std::this_thread::yield();
  EXPECT_FALSE(event.is_complete());
  EXPECT_FALSE(called.is_complete());
  marker->reached = true;
  called.wait();
  EXPECT_TRUE(event.is_complete());
}

/// A device that only notes what it is told to wait for.
class NotingQueue final : public DeviceQueue {
 public:
  std::shared_ptr<const Marker> mark() override { return std::make_shared<WatchedMarker>(); }
  std::shared_ptr<const Timestamp> timestamp() override { return nullptr; }
  void wait(const Marker& marker) override { awaited.push_back(&marker); }
  void synchronize() override { ADD_FAILURE() << "the host waited for the device"; }
  void keep(const Storage& /*storage*/) override {}

  std::vector<const Marker*> awaited;
};

TEST(TaskQueue, OnADeviceGoesOnOnceTheAwaitedWorkIsIssuedAndLeavesTheWaitingToTheDevice) {
  const auto device = std::make_shared<NotingQueue>();
  actors::TaskQueue tasks{
      [&](const Event& event) { event.then([&](const std::exception_ptr&) { tasks.resume(); }); },
      direct_stream(cuda(), device)};
  const Event other;
  bool ran = false;
  tasks.push(actors::TaskQueue::Wait{other});
  tasks.push([&] { ran = true; });
  EXPECT_FALSE(ran);

  const auto marker = std::make_shared<WatchedMarker>();
  other.complete_at(marker);
  EXPECT_TRUE(ran);
  EXPECT_EQ(device->awaited, std::vector<const Marker*>{marker.get()});
  EXPECT_EQ(marker->questions, 0);
}

TEST(DeviceStreams, ActorRunsJobsOnItsOwnThreadAndQueue) {
  Node node;
  const StreamPtr stream = node.new_stream(1, test_device());
  EXPECT_EQ(stream->device(), test_device());
  EXPECT_EQ(stream->queue() != nullptr, test_device().is_cuda());
  Tensor x;
  stream->enqueue([&, caller = std::this_thread::get_id()] {
    EXPECT_NE(std::this_thread::get_id(), caller);
    EXPECT_EQ(current_stream(test_device()), stream);
    x = full({100}, 2, test_device());
  });
  stream->record().wait();
  EXPECT_EQ(sum(x).item(), 200);
}

TEST(DeviceStreams, ErrorOfAJobOrAKernelReachesWhoeverWaits) {
  Node node;
  const StreamPtr from = node.new_stream(1, test_device());
  const StreamPtr to = node.new_stream(1, test_device());
  from->enqueue([] { throw Error("a faulty job"); });
  wait_stream(to, from);
  EXPECT_ERROR(to->synchronize(), Error, "a faulty job");
  EXPECT_ERROR(from->synchronize(), Error, "a faulty job");

  const UseStream use(from);
  const Tensor x = ones({3}, test_device());
  EXPECT_ERROR(index_select(x, 0, arange(4, test_device())).to_vector<float>(), ShapeError,
               "index");
  EXPECT_EQ(sum(x).item(), 3);
}

TEST(DeviceStreams, GraphReplaysInTurnOnAStreamThatIsBehind) {
  Node node;
  const UseStream use(node.new_stream(1, test_device()));
  const TensorFunction twice = compile([](const Tensors& in) -> Tensors { return {2 * in[0]}; });
  const Event gate;
  current_stream(test_device())->wait(gate);
  const Tensor y = twice(twice({ones({100}, test_device())}))[0];
  gate.complete();
  EXPECT_EQ(sum(y).item(), 400);
}

TEST(DeviceStreams, NoContextExistsBeforeTheFirstTensor) {
  REQUIRE_CUDA(1);
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto in_fresh_process = [] {
    const Node node;
    const bool before = has_context(cuda());
    compile([](const Tensors& in) -> Tensors { return {sum(in[0])}; })({ones({4}, cuda())});
    std::_Exit(!before && has_context(cuda()) ? 0 : 1);
  };
  EXPECT_EXIT(in_fresh_process(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace troupe::test
