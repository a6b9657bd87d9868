#include "allocator.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "check.hpp"
#include "scopes.hpp"

namespace troupe::gpu {

void Block::use_on(const Lane& lane) {
  const std::scoped_lock lock(mutex_);
  // The block was reused from another lane's cache, and that lane's earlier work may still touch
  // it.
  if (former_user_ != nullptr && former_user_ != &lane) lane.wait(*former_user_->mark());
  former_user_ = nullptr;
  if (std::ranges::count(users_, &lane) == 0) users_.push_back(&lane);
}

void Block::keep_for(const Lane& lane) {
  const std::scoped_lock lock(mutex_);
  if (std::ranges::count(users_, &lane) == 0) users_.push_back(&lane);
}

std::vector<const Lane*> Block::users() const {
  const std::scoped_lock lock(mutex_);
  std::vector<const Lane*> all = users_;
  if (former_user_ != nullptr && std::ranges::count(all, former_user_) == 0) {
    all.push_back(former_user_);
  }
  return all;
}

int64_t Allocator::capacity_for(int64_t bytes) {
  const auto step = std::max<int64_t>(
      512, static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / 8));
  return std::max(step, (std::min(bytes, INT64_MAX - step) + step - 1) / step * step);
}

BlockPtr Allocator::allocate(int64_t bytes, const Lane& lane) {
  const int64_t capacity = capacity_for(bytes);
  std::unique_ptr<Block> block = reuse(capacity, lane);
  if (!block) {
    std::byte* data = obtain(capacity);
    if (data == nullptr) {
      trim();
      data = obtain(capacity);
    }
    if (data == nullptr) fail(bytes);
    block = std::make_unique<Block>(data, capacity, nullptr);
  }
  {
    const std::scoped_lock lock(mutex_);
    stats_.in_use += capacity;
    stats_.peak = std::max(stats_.peak, stats_.in_use);
  }
  return {block.release(), [this](const Block* freed) {
            give_back(*freed);
            delete freed;
          }};
}

std::unique_ptr<Block> Allocator::reuse(int64_t capacity, const Lane& lane) {
  const std::scoped_lock lock(mutex_);
  const auto take = [&](const Lane* user) -> std::unique_ptr<Block> {
    const auto found = cache_.find({capacity, user});
    if (found == cache_.end() || found->second.empty()) return nullptr;
    auto block = std::make_unique<Block>(found->second.back(), capacity, user);
    found->second.pop_back();
    stats_.cached -= capacity;
    return block;
  };
  if (auto block = take(&lane)) return block;
  if (auto block = take(nullptr)) return block;
  std::erase_if(waiting_, [&](const Waiting& block) {
    if (block.capacity != capacity || !std::ranges::all_of(block.markers, &Marker::is_reached)) {
      return false;
    }
    cache_[{capacity, nullptr}].push_back(block.data);
    return true;
  });
  return take(nullptr);
}

std::byte* Allocator::obtain(int64_t capacity) const {
  const UseDevice use(device_);
  const OutsideCapture outside;
  void* data = nullptr;
  const cudaError_t status = kind_ == Kind::device
                                 ? cudaMalloc(&data, capacity)
                                 : cudaHostAlloc(&data, capacity, cudaHostAllocMapped);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    return nullptr;
  }
  check(status, "allocating memory");
  return static_cast<std::byte*>(data);
}

void Allocator::give_back(const Block& block) noexcept try {
  const std::vector<const Lane*> users = block.users();
  const bool in_order = users.size() == 1 && kind_ == Kind::device;
  Waiting waiting{block.data(), block.capacity(), {}};
  if (!in_order) {
    for (const Lane* user : users) waiting.markers.push_back(user->mark());
  }
  const std::scoped_lock lock(mutex_);
  stats_.in_use -= block.capacity();
  stats_.cached += block.capacity();
  if (waiting.markers.empty()) {
    cache_[{block.capacity(), in_order ? users[0] : nullptr}].push_back(block.data());
  } else {
    waiting_.push_back(std::move(waiting));
  }
} catch (const Error&) {
  return;  // The device has failed, which the next call on it reports.
}

void Allocator::trim() {
  std::vector<std::byte*> blocks;
  std::list<Waiting> waiting;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [key, cached] : std::exchange(cache_, {})) {
      blocks.insert(blocks.end(), cached.begin(), cached.end());
      if (key.second != nullptr && !cached.empty()) {
        waiting.push_back({nullptr, 0, {key.second->mark()}});
      }
    }
    waiting.splice(waiting.end(), waiting_);
    stats_.cached = 0;
  }
  // `cudaFree` does not promise to wait, least of all for another GPU that reads the block.
  for (const Waiting& block : waiting) {
    for (const auto& marker : block.markers) marker->synchronize();
    if (block.data != nullptr) blocks.push_back(block.data);
  }
  const UseDevice use(device_);
  const OutsideCapture outside;
  for (std::byte* data : blocks) {
    check(kind_ == Kind::device ? cudaFree(data) : cudaFreeHost(data), "freeing memory");
  }
}

MemoryStats Allocator::stats() const {
  const std::scoped_lock lock(mutex_);
  return stats_;
}

void Allocator::fail(int64_t bytes) const {
  const auto mebibytes = [](auto count) { return static_cast<double>(count) / (1 << 20); };
  if (kind_ == Kind::pinned) {
    throw OutOfMemory("cuda:{} cannot pin {:.1f} MiB of host memory; free some of the host's",
                      device_, mebibytes(bytes));
  }
  const UseDevice use(device_);
  const OutsideCapture outside;
  size_t free = 0;
  size_t total = 0;
  cudaMemGetInfo(&free, &total);
  throw OutOfMemory(
      "cuda:{} has no room for {:.1f} MiB: this process holds {:.1f} of its {:.1f} MiB, and {:.1f} "
      "are free; use smaller batches or bf16",
      device_, mebibytes(bytes), mebibytes(stats().in_use), mebibytes(total), mebibytes(free));
}

}  // namespace troupe::gpu
