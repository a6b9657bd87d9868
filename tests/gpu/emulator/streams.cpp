// The runtime's calls about streams and events.

#include <chrono>

#include "capture.hpp"
#include "machine.hpp"

struct CUevent_st {
  int device = 0;
  cudaStream_t stream = nullptr;  // Null until it is recorded.
  troupe::emulator::Clock clock;
  std::shared_ptr<std::chrono::steady_clock::time_point> time;  // Null if timing is disabled.
};

namespace troupe::emulator {
namespace {

/// Has the host ask for, or wait for, all that `clock` holds of `stream`.
cudaError_t observe(Lock& lock, cudaStream_t stream, const Clock& clock, bool waits) {
  current_device();
  if (const cudaError_t status = refuse_in_capture()) return status;
  if (stream == nullptr) return health();
  if (waits) await(lock, stream, clock[stream->id]);
  if (stream->done < clock[stream->id]) return cudaErrorNotReady;
  host_clock().join(clock);
  return health();
}

cudaError_t observe(cudaStream_t stream, bool waits) {
  Lock lock = lock_machine();
  if (stream->capture != nullptr) return spoil_capture(stream);
  return observe(lock, stream, Clock(stream->clock), waits);
}

cudaError_t observe(cudaEvent_t event, bool waits) {
  Lock lock = lock_machine();
  return observe(lock, event->stream, event->clock, waits);
}

}  // namespace
}  // namespace troupe::emulator

namespace emulator = troupe::emulator;

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  if (flags != cudaStreamNonBlocking) return cudaErrorInvalidValue;
  const emulator::Lock lock = emulator::lock_machine();
  *stream = emulator::new_stream(emulator::current_device());
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return emulator::observe(stream, false); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return emulator::observe(stream, true); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return emulator::observe(event, false); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return emulator::observe(event, true); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{.device = emulator::current_device()};
  if ((flags & cudaEventDisableTiming) == 0) {
    (*event)->time = std::make_shared<std::chrono::steady_clock::time_point>();
  }
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  emulator::current_device();
  delete event;
  return cudaSuccess;
}

// Graphs are single chains here, so an event has no place in a capture.
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const emulator::Lock lock = emulator::lock_machine();
  if (event->device != stream->device) return cudaErrorInvalidResourceHandle;
  if (stream->capture != nullptr) return emulator::spoil_capture(stream);
  if (event->time) {
    emulator::issue(lock, stream, {"a timestamp", {}, [time = event->time] {
                                     *time = std::chrono::steady_clock::now();
                                   }});
  }
  event->stream = stream;
  event->clock = stream->clock;
  return emulator::health();
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (!start->time || !end->time || start->device != end->device)
    return cudaErrorInvalidResourceHandle;
  for (cudaEvent_t event : {start, end}) {
    if (const cudaError_t status = cudaEventQuery(event)) return status;
  }
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const emulator::Lock lock = emulator::lock_machine();
  if (stream->capture != nullptr) return emulator::spoil_capture(stream);
  if (event->stream == nullptr) return cudaSuccess;
  stream->clock.join(event->clock);
  return emulator::issue(lock, stream,
                         {.name = "a wait",
                          .awaited = event->stream,
                          .awaited_count = event->clock[event->stream->id]});
}
