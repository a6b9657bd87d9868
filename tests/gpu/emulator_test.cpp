// The emulator catches the mistakes that it is there for, and passes the same code without them.

#include <atomic>
#include <cmath>
#include <latch>
#include <set>
#include <thread>

#include <cublasLt.h>
#include <cudnn_graph.h>
#include <cufft.h>
#include <gmock/gmock.h>
#include <nccl.h>

#include "kernel_language.hpp"

namespace troupe::test {
namespace {

using emulator::take_failure;
using testing::HasSubstr;

constexpr int length = 64;
constexpr int64_t buffer_bytes = length * sizeof(float);

cudaStream_t make_stream() {
  cudaStream_t stream = nullptr;
  EXPECT_EQ(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cudaSuccess);
  return stream;
}

float* make_buffer() {
  void* data = nullptr;
  EXPECT_EQ(cudaMalloc(&data, buffer_bytes), cudaSuccess);
  return static_cast<float*>(data);
}

void fill(cudaStream_t stream, float* x, float value) {
  emulator::launch_kernel("fill", stream, 1, length, {{x, buffer_bytes, true}},
                          [=] { x[threadIdx.x] = value; });
}

void twice(cudaStream_t stream, float* out, const float* x) {
  emulator::launch_kernel("twice", stream, 1, length,
                          {{x, buffer_bytes, false}, {out, buffer_bytes, true}},
                          [=] { out[threadIdx.x] = 2 * x[threadIdx.x]; });
}

void order(cudaStream_t first, cudaStream_t second) {
  cudaEvent_t event = nullptr;
  cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
  cudaEventRecord(event, first);
  cudaStreamWaitEvent(second, event, 0);
  cudaEventDestroy(event);
}

class Emulator : public testing::Test {
 protected:
  void TearDown() override { EXPECT_EQ(take_failure(), ""); }

  /// Calls `work` while `a` is capturing, and gives the status with which the capture ends.
  cudaError_t capture(const std::function<void()>& work) {
    cudaGraph_t graph = nullptr;
    cudaGraphCreate(&graph, 0);
    cudaStreamBeginCaptureToGraph(a, graph, nullptr, nullptr, 0, cudaStreamCaptureModeThreadLocal);
    work();
    const cudaError_t status = cudaStreamEndCapture(a, &graph);
    if (status == cudaSuccess) cudaGraphDestroy(graph);
    return status;
  }

  cudaError_t chosen = cudaSetDevice(0);
  cudaStream_t a = make_stream();
  cudaStream_t b = make_stream();
  float* x = make_buffer();
  float* y = make_buffer();
};

TEST_F(Emulator, FreshMemoryIsPoisoned) { EXPECT_TRUE(std::isnan(x[length - 1])); }

TEST_F(Emulator, CatchesTheDestructionOfAGraphWhoseCaptureFailed) {
  cudaGraph_t graph = nullptr;
  cudaGraphCreate(&graph, 0);
  cudaStreamBeginCaptureToGraph(a, graph, nullptr, nullptr, 0, cudaStreamCaptureModeThreadLocal);
  cudaStreamSynchronize(b);
  cudaGraph_t captured = graph;
  EXPECT_EQ(cudaStreamEndCapture(a, &captured), cudaErrorStreamCaptureInvalidated);
  EXPECT_EQ(captured, nullptr);
  cudaGraphDestroy(graph);
  EXPECT_THAT(take_failure(), HasSubstr("the driver has freed"));
}

TEST_F(Emulator, CatchesAMissingEventWait) {
  fill(a, x, 3);
  order(a, b);
  twice(b, y, x);
  EXPECT_EQ(take_failure(), "");
  EXPECT_EQ(y[5], 6);

  fill(a, x, 4);
  twice(b, y, x);
  EXPECT_THAT(take_failure(),
              testing::ContainsRegex("twice on stream .* reads memory that fill on"));
}

TEST_F(Emulator, CatchesAMissingWaitEvenWhenTheProducerHappensToBeDone) {
  std::atomic<bool> ran = false;
  emulator::launch_kernel("early", a, 1, 1, {{x, buffer_bytes, true}}, [&] { ran = true; });
  while (!ran) std::this_thread::yield();
  twice(b, y, x);
  EXPECT_THAT(take_failure(), HasSubstr("nothing orders them"));
}

TEST_F(Emulator, CatchesEarlyReuseOfABuffer) {
  for (const bool waits : {true, false}) {
    fill(a, x, 3);
    order(a, b);
    twice(b, y, x);
    if (waits) cudaStreamSynchronize(b);
    fill(a, x, 0);  // As its next owner would.
    EXPECT_THAT(take_failure(),
                waits ? testing::Matcher<std::string>("") : HasSubstr("writes memory that twice"));
  }
  twice(b, y, x);
  cudaFree(x);
  EXPECT_THAT(take_failure(), HasSubstr("memory is freed while twice may use it"));
}

TEST_F(Emulator, CatchesAMissingSyncthreadsBeforeAReadOrBeforeAWrite) {
  const auto reverse = [&](int skipped_barrier) {
    emulator::launch_kernel("reverse", a, 2, length, {{x, buffer_bytes, true}},
                            [skipped_barrier, out = x] {
                              __shared__ gpu::Shared<float, length> held;
                              const auto i = static_cast<int>(threadIdx.x);
                              held.store(i, static_cast<float>(i));
                              if (skipped_barrier != 1) __syncthreads();
                              out[i] = held.load(length - 1 - i);
                              if (skipped_barrier != 2) __syncthreads();
                              held.store(i, 0);
                            });
    return take_failure();
  };
  EXPECT_THAT(reverse(1), HasSubstr("no __syncthreads"));
  EXPECT_THAT(reverse(2), HasSubstr("no __syncthreads"));
  EXPECT_EQ(reverse(0), "");
  EXPECT_EQ(x[3], length - 4);
}

TEST_F(Emulator, CatchesAShuffleThatPartOfAWarpSkips) {
  emulator::launch_kernel("diverge", a, 1, length, {}, [] {
    if (threadIdx.x != 7) __shfl_xor_sync(~0U, 1, 1);
  });
  EXPECT_THAT(take_failure(), HasSubstr("that others never reach"));
}

TEST_F(Emulator, CatchesAnOverrunByOneElement) {
  const auto read_with = [&](unsigned threads) {
    emulator::launch_kernel("read", a, 1, threads,
                            {{x, buffer_bytes, false}, {y, buffer_bytes, true}},
                            [in = x, out = y] { *out = in[gpu::within(threadIdx.x, length)]; });
    return take_failure();
  };
  EXPECT_EQ(read_with(length), "");
  EXPECT_THAT(read_with(length + 1), HasSubstr("thread 64 of block 0 overruns 64 elements"));
  fill(a, x + 1, 0);
  EXPECT_THAT(take_failure(), HasSubstr("fill overruns its allocation"));
}

TEST_F(Emulator, CatchesTheWrongDeviceAndTheLegacyStream) {
  fill(nullptr, x, 0);
  EXPECT_THAT(take_failure(), HasSubstr("legacy stream"));
  cudaSetDevice(1);
  fill(a, x, 0);
  EXPECT_THAT(take_failure(), HasSubstr("on a stream of GPU 0 while GPU 1 is current"));
  fill(make_stream(), x, 0);
  EXPECT_THAT(take_failure(), HasSubstr("on GPU 1 uses memory of GPU 0"));
}

TEST_F(Emulator, CatchesAHandleOrPlanThatIsCreatedDuringACapture) {
  cublasLtHandle_t blas = nullptr;
  capture([&] { cublasLtCreate(&blas); });
  EXPECT_THAT(take_failure(), HasSubstr("a cuBLASLt handle is created during a capture"));

  cudnnHandle_t cudnn = nullptr;
  capture([&] { cudnnCreate(&cudnn); });
  EXPECT_THAT(take_failure(), HasSubstr("a cuDNN handle is created during a capture"));

  cudnnBackendDescriptor_t plan = nullptr;
  cudnnBackendCreateDescriptor(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, &plan);
  capture([&] { cudnnBackendFinalize(plan); });
  EXPECT_THAT(take_failure(), HasSubstr("a cuDNN plan is created during a capture"));
  cudnnBackendDestroyDescriptor(plan);

  cufftHandle fft = 0;
  capture([&] { cufftCreate(&fft); });
  EXPECT_THAT(take_failure(), HasSubstr("a cuFFT plan is created during a capture"));
  EXPECT_EQ(cufftCreate(&fft), CUFFT_SUCCESS);
}

TEST_F(Emulator, CatchesAPlanWhoseFirstRunIsCaptured) {
  for (const bool is_warm : {false, true}) {
    cufftHandle plan = 0;
    long long size = 8;
    size_t room = 0;
    void* workspace = nullptr;
    cufftCreate(&plan);
    cufftSetAutoAllocation(plan, 0);
    cufftMakePlanMany64(plan, 1, &size, nullptr, 1, 0, nullptr, 1, 0, CUFFT_R2C, 1, &room);
    cudaMalloc(&workspace, room);
    cufftSetWorkArea(plan, workspace);
    cufftSetStream(plan, a);
    const auto transform = [&] { cufftExecR2C(plan, x, reinterpret_cast<cufftComplex*>(y)); };
    if (is_warm) transform();
    capture(transform);
    EXPECT_EQ(take_failure(),
              is_warm ? "" : "the emulator found that a cuFFT plan first runs during a capture");
  }
}

TEST_F(Emulator, AllocatingOrWaitingSpoilsACapture) {
  void* data = nullptr;
  EXPECT_EQ(capture([&] { fill(a, x, 1); }), cudaSuccess);
  EXPECT_EQ(capture([&] { cudaMalloc(&data, 4); }), cudaErrorStreamCaptureInvalidated);
  EXPECT_EQ(capture([&] { cudaStreamSynchronize(b); }), cudaErrorStreamCaptureInvalidated);
  EXPECT_EQ(capture([&] { order(b, a); }), cudaErrorStreamCaptureInvalidated);
  EXPECT_EQ(capture([&] { std::jthread([&] { cudaMalloc(&data, 4); }).join(); }), cudaSuccess);
  EXPECT_TRUE(std::isnan(x[0])) << "a captured kernel ran";
}

/// A GPU's part in up to two communicators. Of two ranks, the other is its `peer`.
struct NcclSide {
  NcclSide(int rank, int device, int ranks, const std::vector<ncclUniqueId>& ids) : peer(1 - rank) {
    cudaSetDevice(device);
    stream = make_stream();
    out = make_buffer();
    in = make_buffer();
    fill(stream, out, static_cast<float>(rank));
    cudaStreamSynchronize(stream);
    for (int i = 0; i < std::ssize(ids) && state == ncclSuccess; ++i) {
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 0;
      ncclCommInitRankConfig(&communicators[i], ranks, ids[i], rank, &config);
      settle(i);
    }
  }

  void settle(int i) {
    do ncclCommGetAsyncError(communicators[i], &state);
    while (state == ncclInProgress);
  }
  void send(int i) {
    ncclSend(out, length, ncclFloat32, peer, communicators[i], stream);
    settle(i);
  }
  void receive(int i) {
    ncclRecv(in, length, ncclFloat32, peer, communicators[i], stream);
    settle(i);
  }

  int peer;
  cudaStream_t stream;
  float *out, *in;
  std::array<ncclComm_t, 2> communicators{};
  ncclResult_t state = ncclSuccess;
};

std::string on_two_ranks(const std::function<void(NcclSide&)>& work, int second_device = 1) {
  std::vector<ncclUniqueId> ids(2);
  for (ncclUniqueId& id : ids) ncclGetUniqueId(&id);
  const auto run = [&](int rank, int device) {
    NcclSide side(rank, device, 2, ids);
    work(side);
    if (cudaStreamSynchronize(side.stream) == cudaSuccess && side.state == ncclSuccess) {
      EXPECT_EQ(side.in[0], side.peer);
    }
    for (ncclComm_t communicator : side.communicators) {
      if (communicator != nullptr) ncclCommAbort(communicator);
    }
  };
  std::jthread second(run, 1, second_device);
  run(0, 0);
  second.join();
  return take_failure();
}

TEST_F(Emulator, CatchesRanksThatBothSendFirst) {
  const auto send_first = [](NcclSide& side) {
    side.send(0);
    side.receive(0);
  };
  EXPECT_THAT(on_two_ranks(send_first), HasSubstr("NCCL is in deadlock"));
  EXPECT_EQ(on_two_ranks([](NcclSide& side) {
              side.peer == 0 ? side.send(0) : side.receive(0);
              side.peer == 0 ? side.receive(0) : side.send(0);
            }),
            "");
}

TEST_F(Emulator, CatchesADeadlockThatRunsThroughTwoCommunicatorsAndAnEvent) {
  const auto crossed = [](NcclSide& side) {
    side.send(side.peer);
    cudaStream_t sender = std::exchange(side.stream, make_stream());
    order(sender, side.stream);
    side.receive(1 - side.peer);
  };
  EXPECT_THAT(on_two_ranks(crossed), HasSubstr("NCCL is in deadlock"));
}

/// Rank 1 does `meanwhile` between rank 0's send and its own receive, and then both swap roles.
std::string with_a_waiting_send(const std::function<void(NcclSide&)>& meanwhile) {
  std::latch has_sent(1);
  return on_two_ranks([&](NcclSide& side) {
    if (side.peer == 1) {
      side.send(0);
      has_sent.count_down();
      side.receive(0);
    } else {
      has_sent.wait();
      meanwhile(side);
      side.receive(0);
      side.send(0);
    }
  });
}

TEST_F(Emulator, CatchesAnAllocationOrANewKernelWhileARankOfTheProcessWaits) {
  const auto allocate = [](NcclSide&) { make_buffer(); };
  EXPECT_THAT(with_a_waiting_send(allocate), HasSubstr("allocating memory on GPU 1 may wait"));
  const auto load = [](NcclSide& side) { twice(side.stream, side.in, side.out); };
  EXPECT_THAT(with_a_waiting_send(load), HasSubstr("loading a kernel on GPU 1 may wait"));
  EXPECT_EQ(with_a_waiting_send([](NcclSide& side) { fill(side.stream, side.in, 0); }), "");
}

TEST_F(Emulator, CatchesCommunicatorsThatShareAGpuInNoOrder) {
  for (const bool is_ordered : {false, true}) {
    std::latch has_launched(1);
    const std::string failure = on_two_ranks([&](NcclSide& side) {
      if (side.peer == 0) {
        has_launched.wait();
        side.receive(0);
        side.send(1);
        return;
      }
      side.send(0);
      cudaStream_t first = std::exchange(side.stream, make_stream());
      if (is_ordered) order(first, side.stream);
      side.receive(1);
      has_launched.count_down();
    });
    EXPECT_EQ(failure.find("of GPU 0, and nothing orders them") != std::string::npos, !is_ordered)
        << failure;
  }
}

TEST_F(Emulator, AddsInAnotherOrderForSomeCommunicators) {
  std::set<float> sums;
  for (int attempt = 0; attempt < 60 && sums.size() < 2; ++attempt) {
    ncclUniqueId id{};
    ncclGetUniqueId(&id);
    std::array<float, 3> results{};
    const auto run = [&](int rank) {
      NcclSide side(rank, rank, 3, {id});
      side.out[0] = std::array{1e8F, 1.F, -1e8F}[rank];
      ncclAllReduce(side.out, side.out, 1, ncclFloat32, ncclSum, side.communicators[0],
                    side.stream);
      side.settle(0);
      cudaStreamSynchronize(side.stream);
      results[rank] = side.out[0];
      ncclCommAbort(side.communicators[0]);
    };
    {
      const std::array threads{std::jthread(run, 0), std::jthread(run, 1), std::jthread(run, 2)};
    }
    sums.insert(results[0]);
  }
  EXPECT_EQ(sums, (std::set<float>{0, 1}));
}

TEST_F(Emulator, RefusesTwoRanksOnOneGpu) {
  on_two_ranks([](NcclSide& side) { EXPECT_EQ(side.state, ncclInvalidUsage); }, 0);
}

}  // namespace
}  // namespace troupe::test
