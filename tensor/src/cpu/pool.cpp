#include "cpu/pool.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

namespace troupe::cpu {
namespace {

constexpr int64_t alignment = 64;
/// A block this large is a model's table on its way, or repays its page faults with much work.
constexpr int64_t never_cached = 256 << 20;

int64_t page_bytes() {
  static const int64_t bytes = ::sysconf(_SC_PAGESIZE);
  return bytes;
}

bool is_small(int64_t bytes) { return bytes < 16 * page_bytes(); }

int64_t rounded_up(int64_t bytes, int64_t grain) { return (bytes + grain - 1) / grain * grain; }

/// Whole pages, or one of sixteen classes per doubling: at most 6% more than was asked for.
int64_t capacity_for(int64_t bytes) {
  if (!is_small(bytes)) return rounded_up(bytes, page_bytes());
  const int64_t wanted = std::max(bytes, alignment);
  const auto grain = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(wanted)) / 16);
  return rounded_up(wanted, std::max(grain, alignment));
}

/// How much the pool may hold beyond its peak, since free runs are not always of the right length.
int64_t slack_for(int64_t peak) { return std::max<int64_t>(peak / 16, 16 << 20); }

// Large blocks are mapped directly: their pages cost nothing until they are touched, may be huge
// pages, and go back to the system when they are released.
std::byte* acquire(int64_t capacity) {
  if (is_small(capacity)) {
    return static_cast<std::byte*>(std::aligned_alloc(alignment, capacity));
  }
  void* data =
      ::mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return nullptr;
  ::madvise(data, capacity, MADV_HUGEPAGE);
  return static_cast<std::byte*>(data);
}

void unmap(FreePages::Run run) {
  ASAN_UNPOISON_MEMORY_REGION(run.data, run.bytes);
  ::munmap(run.data, run.bytes);
}

}  // namespace

void FreePages::add(Run run) {
  if (const auto next = by_address_.find(run.data + run.bytes); next != by_address_.end()) {
    run.bytes += next->second;
    remove({next->second, next->first});
  }
  if (const auto next = by_address_.lower_bound(run.data); next != by_address_.begin()) {
    if (const auto [data, bytes] = *std::prev(next); data + bytes == run.data) {
      run = {bytes + run.bytes, data};
      remove({bytes, data});
    }
  }
  by_size_.insert(run);
  by_address_[run.data] = run.bytes;
  bytes_ += run.bytes;
}

std::byte* FreePages::take(int64_t bytes) {
  const auto found = by_size_.lower_bound({bytes});
  if (found == by_size_.end()) return nullptr;
  const Run run = *found;
  remove(run);
  if (run.bytes > bytes) add({run.bytes - bytes, run.data + bytes});
  return run.data;
}

FreePages::Run FreePages::take_shortest(int64_t bytes) {
  const int64_t length = std::min(bytes, by_size_.begin()->bytes);
  return {length, take(length)};
}

void FreePages::remove(Run run) {
  by_size_.erase(run);
  by_address_.erase(run.data);
  bytes_ -= run.bytes;
}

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
  shrink_cache(0);
}

std::byte* Pool::take(int64_t capacity) {
  const std::scoped_lock lock(mutex_);
  std::byte* data = take_cached(capacity);
  if (data == nullptr) data = take_new(capacity);
  stats_.in_use += capacity;
  stats_.peak = std::max(stats_.peak, stats_.in_use);
  return data;
}

std::byte* Pool::take_cached(int64_t capacity) {
  std::byte* data = nullptr;
  if (!is_small(capacity)) {
    data = pages_.take(capacity);
  } else if (std::vector<std::byte*>& blocks = small_[capacity]; !blocks.empty()) {
    data = blocks.back();
    blocks.pop_back();
  }
  if (data != nullptr) stats_.cached -= capacity;
  return data;
}

std::byte* Pool::take_new(int64_t capacity) {
  const int64_t below_peak = std::max<int64_t>(stats_.peak - stats_.in_use - capacity, 0);
  shrink_cache(below_peak + slack_for(stats_.peak));
  if (std::byte* data = acquire(capacity); data != nullptr) return data;
  shrink_cache(0);
  if (std::byte* data = acquire(capacity); data != nullptr) return data;
  throw OutOfMemory("out of memory: cannot allocate {} MiB beside the {} MiB in use",
                    capacity >> 20, stats_.in_use >> 20);
}

void Pool::give_back(std::byte* data, int64_t capacity) {
  const std::scoped_lock lock(mutex_);
  stats_.in_use -= capacity;
  if (capacity >= never_cached) {
    unmap({capacity, data});
    return;
  }
  stats_.cached += capacity;
  if (is_small(capacity)) {
    small_[capacity].push_back(data);
  } else {
    pages_.add({capacity, data});
  }
}

void Pool::shrink_cache(int64_t bytes) {
  if (stats_.cached <= bytes) return;
  // Small blocks go only when they crowd out the pages.
  if (stats_.cached - pages_.bytes() > bytes / 2) {
    for (const auto& [capacity, blocks] : std::exchange(small_, {})) {
      for (std::byte* data : blocks) {
        ASAN_UNPOISON_MEMORY_REGION(data, capacity);
        std::free(data);
      }
    }
    stats_.cached = pages_.bytes();
  }
  while (stats_.cached > bytes) {
    const FreePages::Run run =
        pages_.take_shortest(rounded_up(stats_.cached - bytes, page_bytes()));
    unmap(run);
    stats_.cached -= run.bytes;
  }
}

}  // namespace troupe::cpu
