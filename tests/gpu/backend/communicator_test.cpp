#include <future>
#include <thread>

#include <gtest/gtest.h>
#include <unistd.h>

#include "support/devices.hpp"
#include "support/expect.hpp"
#include "support/sleepers.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

/// Calls `work` on a thread for each rank, which has the GPU of its number. The ranks share this
/// process, so none may allocate memory or load a kernel while an operation waits for it.
void on_ranks(int ranks, const std::function<void(Communicator&, int rank)>& work) {
  const std::string id = backend(cuda()).communicator_id();
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      const auto communicator = backend(cuda(rank)).communicator(id, rank, ranks);
      communicator->join();
      work(*communicator, rank);
      current_stream(cuda(rank))->synchronize();
    });
  }
}

TEST(CudaCommunicator, SendsArriveInOrderAlthoughTheirTensorsAreDroppedAtOnce) {
  REQUIRE_CUDA(2);
  const Tensor expected = arange(400'000).view({4, -1});
  const Tensor got = empty(expected.shape(), {DType::i64, cuda(1)});
  zeros({1}, {DType::i64, cuda(0)});  // Loads the kernel.
  Tensors sent;
  for (const Tensor& row : unbind(expected)) sent.push_back(row.to(cuda(0)));
  on_ranks(2, [&](Communicator& link, int rank) {
    for (int64_t i = 0; i < 4; ++i) {
      rank == 0 ? link.send(std::exchange(sent[i], {}), 1) : link.receive(got[i], 0);
      if (rank == 0) zeros({100'000}, {DType::i64, cuda(0)});  // In the memory that was just sent.
    }
  });
  EXPECT_TRUE(equal(got.to(Device{}), expected));
}

TEST(CudaCommunicator, GroupLetsBothRanksSendFirst) {
  REQUIRE_CUDA(2);
  const Tensors own{full({3}, 0, cuda(0)), full({3}, 1, cuda(1))};
  const Tensors got{empty_like(own[0]), empty_like(own[1])};
  on_ranks(2, [&](Communicator& link, int rank) {
    link.group([&] {
      link.send(own[rank], 1 - rank);
      link.receive(got[rank], 1 - rank);
    });
  });
  for (const int rank : {0, 1}) EXPECT_TRUE(same_bits(got[rank], own[1 - rank]));
}

TEST(CudaCommunicator, AbortEndsAReceiveThatNobodyAnswersAndTheStreamGoesOn) {
  REQUIRE_CUDA(2);
  const Tensors own{ones({3}, cuda(0)), ones({3}, cuda(1))};
  on_ranks(2, [&](Communicator& link, int rank) {
    const Tensor& x = own[rank];
    if (rank == 0) link.send(x, 1);
    if (rank == 0) return;
    link.receive(x, 0);  // NCCL connects two ranks at their first exchange.
    current_stream(cuda(1))->synchronize();
    link.receive(x, 0);
    const Event received = current_stream(cuda(1))->record();
    EXPECT_FALSE(received.is_complete());
    std::jthread([&] { link.abort(); }).join();
    received.wait();
    EXPECT_ERROR(link.receive(x, 0), Error, "aborted");
    EXPECT_EQ(sum(x.copy_(2)).item(), 6);
  });
}

TEST(CudaCommunicator, AbortEndsAJoinThatNobodyElseComesTo) {
  REQUIRE_CUDA(1);
  const auto link = backend(cuda()).communicator(backend(cuda()).communicator_id(), 0, 2);
  std::promise<pid_t> begun;
  const std::jthread joiner([&] {
    begun.set_value(::gettid());
    EXPECT_ERROR(link->join(), Error, "aborted");
  });
  await_asleep(begun.get_future().get());
  link->abort();
}

TEST(CudaCommunicator, JoinAfterAnAbortFailsAtOnce) {
  REQUIRE_CUDA(1);
  const auto link = backend(cuda()).communicator(backend(cuda()).communicator_id(), 0, 2);
  link->abort();
  EXPECT_ERROR(link->join(), Error, "aborted");
}

TEST(CudaCommunicator, MisuseIsRefused) {
  REQUIRE_CUDA(1);
  Backend& gpu = backend(cuda());
  EXPECT_ERROR(gpu.communicator("short", 0, 2), Error, "128 bytes, not 5");
  EXPECT_ERROR(gpu.communicator(gpu.communicator_id(), 2, 2), Error, "of 2 has no rank 2");
  const auto link = gpu.communicator(gpu.communicator_id(), 0, 2);
  EXPECT_ERROR(link->send(ones({2}), 1), Error, "must be contiguous and on cuda:0");
  EXPECT_ERROR(link->send(ones({2}, cuda()), 1), Error, "join() first");
}

}  // namespace
}  // namespace troupe::test
