#pragma once

// The emulated GPUs of one process. A thread of their own runs the streams' operations, each as
// soon as its stream allows. Whether two operations are ordered is not left to that thread's luck:
// every stream has a vector clock, against which each access is checked when it is issued.

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include <cuda_runtime_api.h>

namespace troupe::emulator {

struct Access {
  const void* data;
  int64_t bytes;
  bool writes;
};

/// For each stream, how many of its operations are known to have run.
class Clock {
 public:
  uint64_t operator[](size_t stream) const { return stream < counts_.size() ? counts_[stream] : 0; }
  void advance(size_t stream, uint64_t count);
  void join(const Clock& other);

 private:
  std::vector<uint64_t> counts_;
};

struct Exchange;

struct Operation {
  std::string name;
  std::vector<Access> accesses;
  std::function<void()> run;  ///< Without the lock.

  // What may hold it up at the head of its stream.
  cudaStream_t awaited = nullptr;
  uint64_t awaited_count = 0;
  std::shared_ptr<Exchange> exchange;
};

/// Held by every call of the emulated libraries.
using Lock = std::unique_lock<std::mutex>;
Lock lock_machine();

/// Checks the operation and queues it, or adds it to the graph that the stream is capturing.
cudaError_t issue(const Lock& lock, cudaStream_t stream, Operation operation);

/// Blocks until `count` of the stream's operations have run.
void await(Lock& lock, cudaStream_t stream, uint64_t count);

/// What the host has seen to be finished, and so comes before all that it issues from now on.
Clock& host_clock();

cudaStream_t new_stream(int device);

/// The calling thread's device. As in CUDA, using it creates its context.
int current_device();

/// Reports a broken rule. Like a real GPU's fault it sticks: nothing more runs, and calls that
/// launch or wait return `cudaErrorLaunchFailure`, whose text is the first message.
void fail(const std::string& message);
cudaError_t health();
const char* failure();

/// For the emulator's own tests: lets the streams drain, and gives and forgets the failure.
std::string take_failure();

}  // namespace troupe::emulator

struct CUstream_st {
  size_t id = 0;
  int device = 0;
  std::deque<troupe::emulator::Operation> queue;
  uint64_t done = 0;
  troupe::emulator::Clock clock;  ///< Of its latest operation.
  cudaGraph_t capture = nullptr;

  uint64_t issued() const { return clock[id]; }
};
