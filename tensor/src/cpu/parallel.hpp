#pragma once

#include <cstdint>
#include <functional>

namespace troupe::cpu {

/// How many threads the budget allows and `cost` elements of work repay; at least 1.
int64_t useful_threads(int64_t cost);

/// Calls `body(begin, end)` on disjoint ranges that cover [0, count), on as many threads as the
/// budget allows and the work repays. `cost` is roughly the number of elements that one item
/// touches. If `body` throws, so does this.
void parallel_for(int64_t count, int64_t cost, const std::function<void(int64_t, int64_t)>& body);

}  // namespace troupe::cpu
