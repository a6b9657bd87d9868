#include "machine.hpp"

#include <atomic>
#include <condition_variable>
#include <set>
#include <thread>

#include <fmt/format.h>

#include "capture.hpp"
#include "counts.hpp"
#include "exchange.hpp"
#include "memory.hpp"
#include "settings.hpp"

namespace troupe::emulator {
namespace {

struct Machine {
  std::mutex mutex;
  std::condition_variable issued, progressed;
  std::deque<CUstream_st> streams;
  Clock host;
  Counts counts;

  std::mutex failure_mutex;
  std::atomic<bool> failed = false;
  std::string failure;
};

// Never destroyed, since its thread outlives `main`.
Machine& machine() {
  static auto* const instance = new Machine;
  return *instance;
}

bool is_ready(const Operation& operation) {
  if (operation.exchange && !make_progress(*operation.exchange)) return false;
  return operation.awaited == nullptr || operation.awaited->done >= operation.awaited_count;
}

void add_to_counts(const Operation& operation) {
  if (operation.accesses.empty()) return;
  std::set<std::pair<const void*, int64_t>> reads;
  std::set<std::pair<const void*, int64_t>> writes;
  Count& count = machine().counts[operation.name];
  ++count.launches;
  for (const auto& [data, bytes, is_write] : operation.accesses) {
    if ((is_write ? writes : reads).emplace(data, bytes).second) count.bytes += bytes;
  }
}

[[noreturn]] void run_streams() {
  Machine& m = machine();
  Lock lock(m.mutex);
  while (true) {
    bool ran = false;
    bool blocked = false;
    // The newest stream goes first, so that a consumer that does not wait overtakes its producer.
    for (size_t i = m.streams.size(); i-- > 0;) {
      CUstream_st& stream = m.streams[i];
      while (!stream.queue.empty() && is_ready(stream.queue.front())) {
        const std::function<void()> run = std::move(stream.queue.front().run);
        lock.unlock();
        if (run && !m.failed && !is_dry_run()) run();
        lock.lock();
        stream.queue.pop_front();
        ++stream.done;
        m.progressed.notify_all();
        ran = true;
      }
      blocked |= !stream.queue.empty();
    }
    if (ran) continue;
    if (blocked) {
      m.issued.wait_for(lock, std::chrono::microseconds(300));  // For other processes.
    } else {
      m.issued.wait(lock);
    }
  }
}

}  // namespace

void Clock::advance(size_t stream, uint64_t count) {
  if (counts_.size() <= stream) counts_.resize(stream + 1);
  counts_[stream] = std::max(counts_[stream], count);
}

void Clock::join(const Clock& other) {
  for (size_t i = 0; i < other.counts_.size(); ++i) advance(i, other.counts_[i]);
}

Lock lock_machine() { return Lock(machine().mutex); }
Clock& host_clock() { return machine().host; }

cudaStream_t new_stream(int device) {
  auto& streams = machine().streams;
  if (streams.empty()) std::thread(run_streams).detach();
  return &streams.emplace_back(CUstream_st{.id = streams.size(), .device = device});
}

cudaError_t issue(const Lock& /*lock*/, cudaStream_t stream, Operation operation) {
  if (stream == nullptr) {
    fail(fmt::format("{} is on the legacy stream", operation.name));
  } else if (stream->device != current_device()) {
    fail(fmt::format("{} is on a stream of GPU {} while GPU {} is current", operation.name,
                     stream->device, current_device()));
  }
  if (health() != cudaSuccess) return health();
  if (stream->capture != nullptr) return add_to_capture(stream, std::move(operation));

  stream->clock.join(host_clock());
  stream->clock.advance(stream->id, stream->issued() + 1);
  for (const Access& access : operation.accesses) check_access(*stream, operation.name, access);
  add_to_counts(operation);
  stream->queue.push_back(std::move(operation));
  machine().issued.notify_one();
  return health();
}

void await(Lock& lock, cudaStream_t stream, uint64_t count) {
  machine().progressed.wait(lock, [&] { return stream->done >= count; });
}

void fail(const std::string& message) {
  Machine& m = machine();
  const std::scoped_lock lock(m.failure_mutex);
  if (m.failed) return;
  m.failure = "the emulator found that " + message;
  m.failed = true;
  fmt::print(stderr, "{}\n", m.failure);
}

cudaError_t health() { return machine().failed ? cudaErrorLaunchFailure : cudaSuccess; }
const char* failure() { return machine().failure.c_str(); }

std::string take_failure() {
  Machine& m = machine();
  Lock lock(m.mutex);
  for (CUstream_st& stream : m.streams) {
    await(lock, &stream, stream.issued());
    m.host.join(stream.clock);
  }
  const std::scoped_lock failure_lock(m.failure_mutex);
  m.failed = false;
  return std::exchange(m.failure, {});
}

}  // namespace troupe::emulator

void take_emulated_counts(troupe::emulator::Counts& counts) {
  const troupe::emulator::Lock lock = troupe::emulator::lock_machine();
  counts = std::exchange(troupe::emulator::machine().counts, {});
}
