#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "troupe/tensor/storage.hpp"

namespace troupe::cpu {

/// Runs of free pages. Neighbours merge, so that pages which served one size can serve another.
class FreePages {
 public:
  struct Run {
    int64_t bytes = 0;
    std::byte* data = nullptr;
    auto operator<=>(const Run&) const = default;
  };

  void add(Run run);
  /// Cuts `bytes` off the shortest run that has them; null if none has.
  std::byte* take(int64_t bytes);
  /// Cuts up to `bytes` off the shortest run, which must exist.
  Run take_shortest(int64_t bytes);
  int64_t bytes() const { return bytes_; }

 private:
  void remove(Run run);

  std::set<Run> by_size_;
  std::map<std::byte*, int64_t> by_address_;
  int64_t bytes_ = 0;
};

/// Keeps freed memory, so that a steady training step takes next to no page faults: small blocks
/// by size class, and large ones as pages. It holds little more than the most that was ever in
/// use, however the sizes change. Any thread may call it, and it must outlive what it hands out.
class Pool {
 public:
  Pool() = default;
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() { shrink_cache(0); }

  std::shared_ptr<Storage> allocate(int64_t bytes);
  MemoryStats stats() const;
  void trim();

 private:
  class Block;

  std::byte* take(int64_t capacity);
  std::byte* take_cached(int64_t capacity);
  std::byte* take_new(int64_t capacity);
  void give_back(std::byte* data, int64_t capacity);
  /// Gives memory back to the system, until at most `bytes` are cached.
  void shrink_cache(int64_t bytes);

  mutable std::mutex mutex_;
  std::map<int64_t, std::vector<std::byte*>> small_;  // By capacity; the warmest block is last.
  FreePages pages_;
  MemoryStats stats_;
};

}  // namespace troupe::cpu
