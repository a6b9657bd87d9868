#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "lane.hpp"
#include "troupe/tensor/storage.hpp"

namespace troupe::gpu {

/// One allocation, with the lanes whose queued work may still touch it. Any thread may use it.
class Block {
 public:
  Block(std::byte* data, int64_t capacity, const Lane* former_user)
      : data_(data), capacity_(capacity), former_user_(former_user) {}

  std::byte* data() const { return data_; }
  int64_t capacity() const { return capacity_; }

  /// Call this before each launch on `lane` that touches the block.
  void use_on(const Lane& lane);
  /// Once the block is freed, keeps it from being reused until `lane` has run all that it had
  /// queued by then.
  void keep_for(const Lane& lane);
  std::vector<const Lane*> users() const;

 private:
  std::byte* data_;
  int64_t capacity_;
  mutable std::mutex mutex_;
  // The lane that used this memory before it was reused; null once the first launch is ordered
  // after that lane's work.
  const Lane* former_user_;
  std::vector<const Lane*> users_;
};

using BlockPtr = std::shared_ptr<Block>;

class BlockStorage final : public Storage {
 public:
  BlockStorage(Device device, BlockPtr block, int64_t bytes)
      : Storage(device, block->data(), bytes), block_(std::move(block)) {}

  const BlockPtr& block() const { return block_; }

 private:
  BlockPtr block_;
};

/// A caching allocator. It keeps freed blocks by size class, since `cudaMalloc` is slow and
/// `cudaFree` waits for the device. A block that only one lane used can be reused by that lane at
/// once, since a lane runs in order. Any other block first waits for an event from each lane that
/// used it. Any thread may call the allocator, and it is never destroyed.
class Allocator {
 public:
  enum class Kind : uint8_t {
    device,
    pinned  ///< Host memory that the device can reach. The host is not a lane, so blocks always
            ///< wait.
  };

  Allocator(int device, Kind kind) : device_(device), kind_(kind) {}

  /// At most an eighth more than `bytes`, and a multiple of 512.
  static int64_t capacity_for(int64_t bytes);

  BlockPtr allocate(int64_t bytes, const Lane& lane);
  MemoryStats stats() const;
  /// Gives all cached blocks back to the driver, which waits for the device.
  void trim();

 private:
  struct Waiting {
    std::byte* data;
    int64_t capacity;
    std::vector<std::shared_ptr<const Marker>> markers;
  };

  std::unique_ptr<Block> reuse(int64_t capacity, const Lane& lane);
  std::byte* obtain(int64_t capacity) const;
  void give_back(const Block& block) noexcept;
  [[noreturn]] void fail(int64_t bytes) const;

  int device_;
  Kind kind_;
  mutable std::mutex mutex_;
  /// Free blocks, by capacity and by the lane that may still be using them, if any.
  std::map<std::pair<int64_t, const Lane*>, std::vector<std::byte*>> cache_;
  std::list<Waiting> waiting_;
  MemoryStats stats_;
};

}  // namespace troupe::gpu
