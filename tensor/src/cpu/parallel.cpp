#include "cpu/parallel.hpp"

#include <algorithm>

#include <omp.h>

#include "troupe/tensor/stream.hpp"

namespace troupe {

// OpenMP keeps this setting per calling thread.
int thread_budget() { return omp_get_max_threads(); }

void set_thread_budget(int threads) {
  if (threads < 1) throw InputError("a thread budget is at least 1, not {}", threads);
  omp_set_num_threads(threads);
}

int64_t cpu::useful_threads(int64_t cost) {
  constexpr int64_t least_work_per_thread = 32 << 10;
  if (cost < 2 * least_work_per_thread || omp_in_parallel() != 0) return 1;
  return std::min<int64_t>(thread_budget(), cost / least_work_per_thread);
}

void cpu::parallel_for(int64_t count, int64_t cost,
                       const std::function<void(int64_t, int64_t)>& body) {
  const int64_t parts = std::min(count, useful_threads(count * cost));
  if (parts <= 1) {
    if (count > 0) body(0, count);
    return;
  }

  std::vector<std::exception_ptr> errors(parts);
#pragma omp parallel for schedule(static, 1)
  for (int64_t part = 0; part < parts; ++part) {
    try {
      body(count * part / parts, count * (part + 1) / parts);
    } catch (...) {
      errors[part] = std::current_exception();
    }
  }
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace troupe
