#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "troupe/tensor/storage.hpp"

namespace troupe::cpu {

/// Keeps freed blocks by size class, so that a steady training step asks the system for no memory
/// and takes no page faults. When sizes keep changing, the cache is emptied once it has outgrown
/// both the peak in use and 64 MiB. Any thread may call it, and it must outlive what it hands out.
class Pool {
 public:
  Pool() = default;
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() { empty_cache(); }

  std::shared_ptr<Storage> allocate(int64_t bytes);
  MemoryStats stats() const;
  void trim();

 private:
  class Block;

  std::byte* take(int64_t capacity);
  void give_back(std::byte* data, int64_t capacity);
  void empty_cache();

  mutable std::mutex mutex_;
  std::map<int64_t, std::vector<std::byte*>> cache_;  // By capacity; the warmest block is last.
  MemoryStats stats_;
};

}  // namespace troupe::cpu
