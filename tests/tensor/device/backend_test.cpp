// What a back end stands on: memory, threads, events and streams.

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include <gtest/gtest.h>

#include "cpu/parallel.hpp"
#include "cpu/pool.hpp"
#include "lazy_stream.hpp"
#include "support/expect.hpp"
#include "troupe/tensor/nn.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/optim.hpp"
#include "troupe/tensor/stream.hpp"

namespace troupe::test {
namespace {

constexpr int64_t mebibyte = 1 << 20;

/// Two steps that use every kind of kernel. Nothing here waits for the stream.
Tensor train_a_little() {
  const UseRandomKey key(1);
  nn::Sequential model;
  const Tensor table = model.add<nn::Embedding>(11, 6).weight;
  model.add<nn::LayerNorm>(6);
  model.add<nn::Apply>([](const Tensor& x) { return attention(x, x, x, {.dropout = 0.25}); });
  model.add<nn::Linear>(6, 11);
  optim::Optimizer optimizer(model.parameters(), optim::AdamW{});
  for (int step = 0; step < 2; ++step) {
    const Tensor ids = randint(0, 11, {2, 3, 5});
    cross_entropy(tril(model(ids)), ids).backward();
    optimizer.step();
  }
  return table.detach() + optim::sum_of_squares(table.grad());
}

TEST(Pool, BlocksAreAlignedAndLittleLargerThanAskedFor) {
  cpu::Pool pool;
  for (const int64_t bytes : {0, 1, 65, 4097, 262'143, 262'145, 5'000'001}) {
    const auto block = pool.allocate(bytes);
    EXPECT_EQ(block->bytes(), bytes);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(block->data()) % 64, 0);
    EXPECT_GE(pool.stats().in_use, bytes);
    EXPECT_LE(pool.stats().in_use, bytes + bytes / 16 + 64);
  }
}

TEST(Pool, FreedBlockIsReusedAndALiveOneIsNot) {
  cpu::Pool pool;
  const std::byte* freed = pool.allocate(mebibyte)->data();
  EXPECT_EQ(pool.stats().cached, mebibyte);
  const auto first = pool.allocate(mebibyte - 100);
  const auto second = pool.allocate(mebibyte);
  EXPECT_EQ(first->data(), freed);
  EXPECT_NE(second->data(), freed);
  EXPECT_EQ(pool.stats().cached, 0);
  EXPECT_EQ(pool.stats().peak, 2 * mebibyte);
}

TEST(Pool, CacheStaysBoundedUnderChangingSizes) {
  cpu::Pool pool;
  for (int64_t size = 64; size <= 512; ++size) {
    pool.allocate(size * mebibyte);  // Never touched, so it takes only addresses.
    ASSERT_LE(pool.stats().cached, 2 * pool.stats().peak) << "at " << size << " MiB";
  }
}

TEST(Pool, SteadyTrainingAsksForNoMoreMemory) {
  train_a_little();
  const MemoryStats warm = memory_stats();
  train_a_little();
  EXPECT_EQ(memory_stats().in_use, warm.in_use);
  EXPECT_EQ(memory_stats().cached, warm.cached);
}

TEST(Pool, ThreadsNeverGetTheSameBlock) {
  cpu::Pool pool;
  const auto use_blocks = [&](std::byte mark) {
    for (int i = 0; i < 2000; ++i) {
      const auto block = pool.allocate(64);
      *block->data() = mark;
      if (i % 100 == 0) std::this_thread::yield();
      ASSERT_EQ(*block->data(), mark);
    }
  };
  std::jthread other(use_blocks, std::byte{1});
  use_blocks(std::byte{2});
  other.join();
  EXPECT_EQ(pool.stats().in_use, 0);
}

TEST(Pool, ImpossibleRequestIsAnErrorThatLeavesThePoolUsable) {
  cpu::Pool pool;
  const auto held = pool.allocate(mebibyte);
  EXPECT_ERROR(pool.allocate(int64_t{1} << 60), Error, "MiB beside the 1 MiB in use");
  EXPECT_EQ(pool.stats().peak, mebibyte);
  EXPECT_EQ(pool.allocate(8)->bytes(), 8);
}

TEST(Threads, BudgetBelongsToTheCallingThread) {
  const int before = thread_budget();
  std::jthread([&] {
    set_thread_budget(before + 1);
    EXPECT_EQ(thread_budget(), before + 1);
  }).join();
  EXPECT_EQ(thread_budget(), before);
  EXPECT_ERROR(set_thread_budget(0), InputError, "at least 1, not 0");
}

TEST(Threads, ErrorInAKernelsThreadReachesTheCaller) {
  std::jthread([] {
    set_thread_budget(3);
    std::atomic<int64_t> covered = 0;
    const auto fail_in_the_last_part = [&](int64_t begin, int64_t end) {
      covered += end - begin;
      if (end == 100) throw ShapeError("from {}", begin);
    };
    EXPECT_ERROR(cpu::parallel_for(100, mebibyte, fail_in_the_last_part), ShapeError, "from 66");
    EXPECT_EQ(covered, 100);
  }).join();
}

TEST(Event, WaitReturnsOnceAnotherThreadCompletesACopy) {
  const Event event;
  EXPECT_FALSE(event.is_complete());
  int result = 0;
  const std::jthread worker([&result, event] {
    result = 42;
    event.complete();
  });
  event.wait();
  EXPECT_EQ(result, 42);
  EXPECT_TRUE(event.is_complete());
}

TEST(Event, CallbacksRunOnceAndInOrderWheneverTheyWereAdded) {
  const Event event;
  std::vector<int> calls;
  event.then([&](const std::exception_ptr&) { calls.push_back(1); });
  event.then([&](const std::exception_ptr&) {
    event.then([&](const std::exception_ptr&) { calls.push_back(2); });
  });
  EXPECT_TRUE(calls.empty());
  event.complete();
  event.complete();
  event.then([&](const std::exception_ptr&) { calls.push_back(3); });
  EXPECT_EQ(calls, (std::vector{1, 2, 3}));
}

TEST(Event, FirstOutcomeReachesEveryListener) {
  const Event event;
  const std::exception_ptr error = std::make_exception_ptr(ShapeError("it broke"));
  std::vector<std::exception_ptr> heard;
  const auto listen = [&](const std::exception_ptr& outcome) { heard.push_back(outcome); };
  event.then(listen);
  event.complete(error);
  event.complete();
  event.then(listen);
  EXPECT_EQ(heard, (std::vector{error, error}));
  EXPECT_ERROR(event.wait(), ShapeError, "it broke");
  EXPECT_ERROR(default_stream()->wait(event), ShapeError, "it broke");
}

TEST(Event, CallbackThatThrowsDoesNotStrandTheOthers) {
  const Event event;
  const Event next;
  event.then([](const std::exception_ptr&) { throw Error("a faulty callback"); });
  event.then([&](const std::exception_ptr& error) { next.complete(error); });
  EXPECT_ERROR(event.complete(), Error, "a faulty callback");
  EXPECT_TRUE(next.is_complete());
}

TEST(Stream, DefaultOneHasAlwaysFinished) {
  bool ran = false;
  default_stream()->enqueue([&] { ran = true; });
  EXPECT_TRUE(ran);
  EXPECT_TRUE(default_stream()->record().is_complete());
}

TEST(Stream, ScopesNestForEachDeviceAndThread) {
  const Device gpu{Device::Kind::cuda, 1};
  const StreamPtr outer = std::make_shared<LazyStream>();
  const StreamPtr inner = std::make_shared<LazyStream>();
  const StreamPtr elsewhere = std::make_shared<LazyStream>(gpu);
  {
    const UseStream use_outer(outer);
    {
      const UseStream use_inner(inner);
      const UseStream use_elsewhere(elsewhere);
      EXPECT_EQ(current_stream(), inner);
      EXPECT_EQ(current_stream(gpu), elsewhere);
      std::jthread([] { EXPECT_EQ(current_stream(), default_stream()); }).join();
    }
    EXPECT_EQ(current_stream(), outer);
  }
  EXPECT_EQ(current_stream(), default_stream());
  EXPECT_ERROR(const UseStream null(nullptr), Error, "the stream is null");
}

TEST(Stream, KernelsRunLaterAndReadingWaitsForThem) {
  const Tensor x = ones({1});
  const UseStream use(std::make_shared<LazyStream>());
  x += 1;
  x *= 3;
  EXPECT_EQ(*x.data<float>(), 1);
  EXPECT_EQ(x.item(), 6);
}

TEST(Stream, QueuedKernelsKeepTheirTensorsAlive) {
  Tensor x = full({100}, 3);
  const std::weak_ptr<Storage> memory = x.storage();
  const UseStream use(std::make_shared<LazyStream>());
  const Tensor y = square(std::exchange(x, {}));
  EXPECT_FALSE(memory.expired());
  EXPECT_TRUE(same_bits(y, full({100}, 9)));
  EXPECT_TRUE(memory.expired());
}

TEST(Stream, TrainingGivesTheSameBitsWhenEveryKernelRunsLate) {
  const UseStream lazy(std::make_shared<LazyStream>());
  const Event start = current_stream()->record();
  const Tensor late = train_a_little();
  EXPECT_FALSE(start.is_complete()) << "an operation waited for the stream";
  current_stream()->synchronize();

  const UseStream eager(default_stream());
  EXPECT_TRUE(same_bits(late, train_a_little()));
}

}  // namespace
}  // namespace troupe::test
