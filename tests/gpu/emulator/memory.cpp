// The runtime's calls that allocate and copy memory.

#include "memory.hpp"

#include <cstdlib>
#include <cstring>
#include <map>

#include <fmt/format.h>

#include "capture.hpp"
#include "exchange.hpp"
#include "ipc.hpp"
#include "settings.hpp"

namespace troupe::emulator {
namespace {

constexpr int on_host = -1;
constexpr std::string_view peer_copy = "a copy between GPUs";

struct PastAccess {
  uintptr_t begin, end;
  bool writes;
  const CUstream_st* stream;
  uint64_t position;
  std::string operation;

  bool precedes(const Clock& clock) const { return clock[stream->id] >= position; }
};

struct Allocation {
  int device;
  size_t bytes;
  std::vector<PastAccess> past;
};

using Allocations = std::map<const std::byte*, Allocation, std::greater<>>;

Allocations& allocations() {
  static auto* const all = new Allocations;
  return *all;
}

Allocation* holder_of(const void* data, size_t bytes) {
  const auto* first = static_cast<const std::byte*>(data);
  const auto found = allocations().lower_bound(first);
  if (found == allocations().end() || first - found->first + bytes > found->second.bytes)
    return nullptr;
  return &found->second;
}

size_t free_bytes(int device) {
  size_t used = 0;
  for (const auto& [data, allocation] : allocations()) {
    if (allocation.device == device) used += allocation.bytes;
  }
  return device_memory() - std::min(used, device_memory());
}

cudaError_t allocate(void** data, size_t bytes, bool pinned) {
  const Lock lock = lock_machine();
  const int device = current_device();
  if (const cudaError_t status = refuse_in_capture()) return status;
  expect_may_block("allocating memory");
  if (!pinned && bytes > free_bytes(device)) return cudaErrorMemoryAllocation;
  if (::posix_memalign(data, bytes % ipc_page == 0 ? 4096 : 256, bytes) != 0) {
    return cudaErrorMemoryAllocation;
  }
  poison(*data, bytes);
  allocations()[static_cast<std::byte*>(*data)] = {pinned ? on_host : device, bytes, {}};
  return cudaSuccess;
}

cudaError_t release(void* data, bool pinned) {
  const Lock lock = lock_machine();
  if (const cudaError_t status = refuse_in_capture()) return status;
  expect_may_block("freeing memory");
  const auto found = allocations().find(static_cast<std::byte*>(data));
  if (found == allocations().end() || (found->second.device == on_host) != pinned) {
    return cudaErrorInvalidValue;
  }
  const size_t bytes = found->second.bytes;
  remove_allocation(data);
  if (health() != cudaSuccess) return health();
  end_export(data, bytes);
  std::free(data);
  return cudaSuccess;
}

cudaError_t copy(std::string_view name, void* to, int to_device, const void* from, int from_device,
                 size_t bytes, cudaStream_t stream) {
  const Lock lock = lock_machine();
  const auto lies_on = [bytes](const void* data, int device) {
    const Allocation* allocation = holder_of(data, bytes);
    return allocation != nullptr && allocation->device == device;
  };
  if (!lies_on(to, to_device) || !lies_on(from, from_device)) {
    fail(fmt::format("{} has an end that is not pinned, too short or on another device", name));
  }
  if (is_dry_run() && to_device == on_host) std::memset(to, 0, bytes);
  const auto size = static_cast<int64_t>(bytes);
  return issue(lock, stream, {std::string(name), {{from, size, false}, {to, size, true}}, [=] {
                                std::memcpy(to, from, bytes);
                              }});
}

}  // namespace

void poison(void* data, size_t bytes) {
  if (!is_dry_run()) std::memset(data, 0xFF, bytes);
}

size_t allocation_bytes(const void* data) {
  const auto found = allocations().find(static_cast<const std::byte*>(data));
  return found == allocations().end() || found->second.device != current_device()
             ? 0
             : found->second.bytes;
}

void add_allocation(const void* data, size_t bytes) {
  allocations()[static_cast<const std::byte*>(data)] = {current_device(), bytes, {}};
}

void remove_allocation(const void* data) {
  for (const PastAccess& past : allocations().at(static_cast<const std::byte*>(data)).past) {
    if (!past.precedes(host_clock()))
      fail(fmt::format("memory is freed while {} may use it", past.operation));
  }
  allocations().erase(static_cast<const std::byte*>(data));
}

void check_access(const CUstream_st& stream, std::string_view operation, const Access& access) {
  if (access.bytes == 0) return;
  Allocation* allocation = holder_of(access.data, access.bytes);
  if (allocation == nullptr) {
    fail(fmt::format("{} overruns its allocation, or has none", operation));
    return;
  }
  if (allocation->device != on_host && allocation->device != stream.device &&
      operation != peer_copy) {
    fail(fmt::format("{} on GPU {} uses memory of GPU {}", operation, stream.device,
                     allocation->device));
  }

  const auto begin = reinterpret_cast<uintptr_t>(access.data);
  const uintptr_t end = begin + access.bytes;
  std::erase_if(allocation->past, [&](const PastAccess& past) {
    if (!past.precedes(stream.clock)) {
      if (past.begin < end && begin < past.end && (past.writes || access.writes)) {
        fail(fmt::format(
            "{} on stream {} {} memory that {} on stream {} {}, and nothing orders them", operation,
            stream.id, access.writes ? "writes" : "reads", past.operation, past.stream->id,
            past.writes ? "writes" : "reads"));
      }
      return false;
    }
    // Whatever would conflict with it then conflicts with this access too.
    const bool covered = begin <= past.begin && past.end <= end && (access.writes || !past.writes);
    return covered || past.precedes(host_clock());
  });
  allocation->past.push_back(
      {begin, end, access.writes, &stream, stream.issued(), std::string(operation)});
}

}  // namespace troupe::emulator

namespace emulator = troupe::emulator;

cudaError_t cudaMalloc(void** data, size_t bytes) { return emulator::allocate(data, bytes, false); }
cudaError_t cudaFree(void* data) { return emulator::release(data, false); }
cudaError_t cudaFreeHost(void* data) { return emulator::release(data, true); }

cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned /*flags*/) {
  return emulator::allocate(data, bytes, true);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const emulator::Lock lock = emulator::lock_machine();
  *free = emulator::free_bytes(emulator::current_device());
  *total = emulator::device_memory();
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const int device = emulator::current_device();
  return emulator::copy(kind == cudaMemcpyDeviceToDevice ? "a copy" : "a copy across the bus", to,
                        kind == cudaMemcpyDeviceToHost ? emulator::on_host : device, from,
                        kind == cudaMemcpyHostToDevice ? emulator::on_host : device, bytes, stream);
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  return emulator::issue(emulator::lock_machine(), stream,
                         {"a fill", {{data, static_cast<int64_t>(bytes), true}}, [=] {
                            std::memset(data, value, bytes);
                          }});
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device,
                                size_t bytes, cudaStream_t stream) {
  return emulator::copy(emulator::peer_copy, to, to_device, from, from_device, bytes, stream);
}
