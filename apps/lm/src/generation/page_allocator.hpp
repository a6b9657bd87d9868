#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <memory>
#include <set>

namespace troupe::lm {

/// Hands out the numbers of a cache's pages. A page is free again when its last holder lets go, so
/// the allocator must outlive them all.
class PageAllocator {
 public:
  using Page = std::shared_ptr<const int64_t>;

  /// Pages past the `budget` are not `available`, but may be taken, up to the `limit`.
  PageAllocator(int64_t budget, int64_t limit) : budget_(budget), limit_(limit) {}
  PageAllocator(const PageAllocator&) = delete;
  PageAllocator& operator=(const PageAllocator&) = delete;

  int64_t available() const { return budget_ - touched_ + std::ssize(returned_); }

  /// The lowest free page, so that the cache grows no more than it must. There must be one.
  Page take() {
    const int64_t page =
        returned_.empty() ? touched_++ : returned_.extract(returned_.begin()).value();
    return {new int64_t(page), [this](const int64_t* number) {
              returned_.insert(*number);
              delete number;  // NOLINT(cppcoreguidelines-owning-memory)
            }};
  }

  /// A size that holds every page so far. It doubles, since each growth copies the cache.
  int64_t cache_pages() const {
    return std::min(static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(touched_))),
                    touched_ > budget_ ? limit_ : budget_);
  }

 private:
  int64_t budget_, limit_;
  int64_t touched_ = 0;
  std::set<int64_t> returned_;
};

}  // namespace troupe::lm
