// Tensors and gradients that pass between streams. Gates, not delays, decide which stream is late.

#include "troupe/tensor/copy_wait.hpp"

#include <chrono>
#include <thread>

#include <gtest/gtest.h>

#include "net/credentials.hpp"
#include "support/expect.hpp"
#include "support/files.hpp"
#include "troupe/actors/node.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

/// Holds back a stream's later work until it is opened or ends.
class StreamGate {
 public:
  explicit StreamGate(const StreamPtr& stream) { stream->wait(opened_); }
  StreamGate(const StreamGate&) = delete;
  StreamGate& operator=(const StreamGate&) = delete;
  ~StreamGate() { open(); }

  void open() const { opened_.complete(); }

 private:
  Event opened_;
};

class CopyWait : public testing::Test {
 protected:
  static auto on(const StreamPtr& stream, const auto& work) {
    const UseStream use(stream);
    return work();
  }

  /// Whether `stream` has work that it cannot get to. One that is free would be done in a moment.
  static bool is_held(const StreamPtr& stream) {
    const Event done = stream->record();
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    return !done.is_complete();
  }

  /// Ones, whose memory holds zeros until `stream` gets to them.
  static Tensor late_ones(const StreamPtr& stream) {
    const Tensor x = zeros({100});
    return on(stream, [&] { return x.copy_(1); });
  }

  /// Sends `x`, which is 100 ones, from one stream to the other, and a gradient back.
  static Tensor pass(const StreamPtr& from, const StreamPtr& to, const Tensor& x) {
    const Tensor y = wait(from, to, copy(from, to, {x.requires_grad_()}))[0];
    return on(to, [&] {
      norm(y).backward();
      return sum(y);
    });
  }

  static void expect_passed(const StreamPtr& from, const StreamPtr& to, const Tensor& x,
                            const Tensor& total) {
    EXPECT_EQ(on(to, [&] { return total.item(); }), 100);
    EXPECT_NEAR(on(from, [&] { return sum(x.grad()).item(); }), 10, 1e-5);
  }

 private:
  NodeOptions options() const {
    EXPECT_TRUE(Credentials::create(folder_ / "credentials"));
    return {.credentials = folder_ / "credentials"};
  }

  TempDir folder_;
  Node node_{options()};

 protected:
  StreamPtr previous = node_.new_stream();
  StreamPtr next = node_.new_stream();
};

TEST_F(CopyWait, ValuesAndGradientsPassOnTheSynchronousStream) {
  const Tensor x = ones({100});
  expect_passed(default_stream(), default_stream(), x, pass(default_stream(), default_stream(), x));
}

TEST_F(CopyWait, ValuesAndGradientsPassBetweenAsynchronousStreamsWhicheverIsLate) {
  for (const StreamPtr& late : {previous, next}) {
    const StreamGate gate(late);
    const Tensor x = late_ones(previous);
    const Tensor total = pass(previous, next, x);
    EXPECT_TRUE(is_held(late == next ? previous : next));
    gate.open();
    expect_passed(previous, next, x, total);
  }
}

TEST_F(CopyWait, SynchronousStreamBlocksForAnAsynchronousOne) {
  for (const auto& [from, to] :
       {std::pair{previous, default_stream()}, {default_stream(), previous}}) {
    previous->enqueue([] { std::this_thread::sleep_for(std::chrono::milliseconds(100)); });
    const Tensor x = late_ones(from);
    expect_passed(from, to, x, pass(from, to, x));
  }
}

TEST_F(CopyWait, WithoutWaitStaleDataIsSeen) {
  const StreamGate gate(previous);
  const Tensor y = copy(previous, next, {ones({100})})[0];
  y.copy_(0);  // Stands for whatever the new memory held.
  EXPECT_EQ(on(next, [&] { return sum(y).item(); }), 0);
  gate.open();
  const Tensor awaited = wait(previous, next, {y})[0];
  EXPECT_EQ(on(next, [&] { return sum(awaited).item(); }), 100);
}

TEST_F(CopyWait, OutputsOfWaitShareItsNode) {
  const Tensors outputs =
      wait(previous, next, {ones({1}).requires_grad_(), ones({2}).requires_grad_()});
  const auto node = autograd::gradient_edge(outputs[0]).node;
  EXPECT_EQ(node, autograd::gradient_edge(outputs[1]).node);
  EXPECT_EQ(node->name(), "wait");
}

TEST_F(CopyWait, DroppedSourceIsNotReusedWhileItsCopyIsQueued) {
  for (const bool as_view : {false, true}) {
    const StreamGate gate(previous);
    const Tensors copies =
        copy(previous, next, {as_view ? ones({200}).slice(0, 100) : ones({100})});
    const Tensors newcomers{zeros({100}), zeros({200})};
    gate.open();
    const Tensor y = wait(previous, next, copies)[0];
    EXPECT_EQ(on(next, [&] { return sum(y).item(); }), 100);
  }
}

TEST_F(CopyWait, RecordStreamKeepsMemoryUntilTheStreamIsThroughWithIt) {
  const StreamGate gate(next);
  Tensor x = ones({100});
  const std::weak_ptr<Storage> memory = x.storage();
  record_stream(std::exchange(x, {}).slice(0, 50), next);
  EXPECT_FALSE(memory.expired());
  gate.open();
  next->synchronize();
  EXPECT_TRUE(memory.expired());
}

TEST_F(CopyWait, ErrorOfAJobReachesWhoeverWaitsOnItsStream) {
  previous->enqueue([] { throw Error("a faulty job"); });
  const Tensor y = wait(previous, next, copy(previous, next, {ones({1})}))[0];
  EXPECT_ERROR(on(next, [&] { return y.item(); }), Error, "a faulty job");
  EXPECT_ERROR(wait_stream(default_stream(), previous), Error, "a faulty job");
  EXPECT_ERROR(previous->synchronize(), Error, "a faulty job");
}

TEST_F(CopyWait, BackwardRunsEachNodeAndSinkOnTheStreamThatRecordedIt) {
  std::vector<StreamPtr> seen;
  const auto noted = [&](const Tensor& x) {
    return autograd::record("noted", {x}, x, [&](const Tensor& grad, autograd::Needs) {
      seen.push_back(current_stream());
      return autograd::Gradients{grad};
    });
  };
  const Tensor first = on(previous, [&] { return noted(zeros({}).requires_grad_()); });
  const Tensor second = on(next, [&] { return noted(first); });
  const auto sink = [&](const Tensor&, const autograd::Gradient&) {
    seen.push_back(current_stream());
  };
  autograd::backward({autograd::gradient_edge(noted(second))}, {ones({})}, {.sink = sink});
  EXPECT_EQ(seen, (std::vector{default_stream(), next, previous, previous}));
}

TEST_F(CopyWait, BackwardWaitsForTheGradientThatTheCallerGives) {
  const Tensor x = ones({100}).requires_grad_();
  const Tensor y = on(previous, [&] { return 2 * x; });
  const StreamGate gate(next);
  const Tensor grad = late_ones(next);
  on(next, [&] { y.backward(grad); });
  EXPECT_TRUE(is_held(previous));
  gate.open();
  EXPECT_EQ(on(previous, [&] { return sum(x.grad()).item(); }), 200);
}

TEST_F(CopyWait, CallersStreamWaitsForAllThatBackwardUsed) {
  const Tensor x = ones({100}).requires_grad_();
  const Tensor keeps_the_accumulator = on(previous, [&] { return x.view({100}); });
  const StreamGate gate(previous);
  on(next, [&] { sum(3 * x).backward(); });
  EXPECT_TRUE(is_held(next));
  gate.open();
  EXPECT_EQ(on(next, [&] { return sum(x.grad()).item(); }), 300);
}

TEST_F(CopyWait, GradientsFromTwoStreamsAddUpOnlyWhenBothAreThere) {
  const Tensor x = ones({100}).requires_grad_();
  const UseStream use(next);
  const Tensor shared = 1 * x;
  wait_stream(previous, next);
  const Tensor aside = on(previous, [&] { return 2 * shared; });
  wait_stream(next, previous);
  const Tensor total = sum(aside + 3 * shared);
  const StreamGate gate(previous);
  Event added;
  const auto sink = [&](const Tensor& leaf, const autograd::Gradient& gradient) {
    autograd::accumulate_grad(leaf, gradient);
    added = current_stream()->record();
  };
  autograd::backward({autograd::gradient_edge(total)}, {ones({})}, {.sink = sink});
  EXPECT_TRUE(is_held(next));
  EXPECT_FALSE(added.is_complete());
  gate.open();
  EXPECT_EQ(sum(x.grad()).item(), 500);
}

}  // namespace
}  // namespace troupe::test
