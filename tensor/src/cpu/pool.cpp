#include "cpu/pool.hpp"

#include <bit>
#include <cstdlib>

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

namespace troupe::cpu {
namespace {

constexpr int64_t alignment = 64;
constexpr int64_t smallest_mapping = 256 << 10;
constexpr int64_t always_cacheable = 64 << 20;

/// Sixteen classes per doubling, so a block is at most 6% larger than was asked for.
int64_t capacity_for(int64_t bytes) {
  const auto wanted = static_cast<uint64_t>(std::max(bytes, alignment));
  const uint64_t grain = std::max<uint64_t>(std::bit_floor(wanted) / 16, alignment);
  return static_cast<int64_t>((wanted + grain - 1) / grain * grain);
}

// Large blocks are mapped directly: their pages cost nothing until they are touched, may be huge
// pages, and go back to the system when they are released.
std::byte* acquire(int64_t capacity) {
  if (capacity < smallest_mapping) {
    return static_cast<std::byte*>(std::aligned_alloc(alignment, capacity));
  }
  void* data =
      ::mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return nullptr;
  ::madvise(data, capacity, MADV_HUGEPAGE);
  return static_cast<std::byte*>(data);
}

void release(std::byte* data, int64_t capacity) {
  ASAN_UNPOISON_MEMORY_REGION(data, capacity);
  if (capacity < smallest_mapping) {
    std::free(data);
  } else {
    ::munmap(data, capacity);
  }
}

}  // namespace

class Pool::Block final : public Storage {
 public:
  Block(Pool& pool, int64_t bytes)
      : Storage({}, pool.take(capacity_for(bytes)), bytes), pool_(&pool) {
    ASAN_POISON_MEMORY_REGION(data(), capacity_for(bytes));
    ASAN_UNPOISON_MEMORY_REGION(data(), bytes);
  }

  ~Block() override {
    ASAN_POISON_MEMORY_REGION(data(), capacity_for(bytes()));
    pool_->give_back(data(), capacity_for(bytes()));
  }

 private:
  Pool* pool_;
};

std::shared_ptr<Storage> Pool::allocate(int64_t bytes) {
  return std::make_shared<Block>(*this, bytes);
}

MemoryStats Pool::stats() const {
  const std::scoped_lock lock(mutex_);
  return stats_;
}

void Pool::trim() {
  const std::scoped_lock lock(mutex_);
  empty_cache();
}

std::byte* Pool::take(int64_t capacity) {
  const std::scoped_lock lock(mutex_);
  std::byte* data = nullptr;
  if (const auto found = cache_.find(capacity); found != cache_.end() && !found->second.empty()) {
    data = found->second.back();
    found->second.pop_back();
    stats_.cached -= capacity;
  } else {
    if (stats_.cached > std::max(stats_.peak, always_cacheable)) empty_cache();
    data = acquire(capacity);
    if (data == nullptr) {
      empty_cache();
      data = acquire(capacity);
    }
    if (data == nullptr) {
      throw OutOfMemory("out of memory: cannot allocate {} MiB beside the {} MiB in use",
                        capacity >> 20, stats_.in_use >> 20);
    }
  }
  stats_.in_use += capacity;
  stats_.peak = std::max(stats_.peak, stats_.in_use);
  return data;
}

void Pool::give_back(std::byte* data, int64_t capacity) {
  const std::scoped_lock lock(mutex_);
  cache_[capacity].push_back(data);
  stats_.in_use -= capacity;
  stats_.cached += capacity;
}

void Pool::empty_cache() {
  for (const auto& [capacity, blocks] : std::exchange(cache_, {})) {
    for (std::byte* data : blocks) release(data, capacity);
  }
  stats_.cached = 0;
}

}  // namespace troupe::cpu
