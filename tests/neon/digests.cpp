// Prints whether this processor's kernels give the recorded digests, on one thread and on three.

#include "cpu/digests.hpp"

#include "cpu/simd/simd.hpp"

int main() try {
  fmt::print("vectors of {} floats\n", troupe::cpu::simd().width);
  int differences = 0;
  for (const int threads : {1, 3}) {
    troupe::set_thread_budget(threads);
    for (const auto& work : troupe::test::digests::workloads) {
      const std::string digest = work.digest();
      differences += digest == work.expected ? 0 : 1;
      fmt::print("{:<20} {} threads  {}  {}\n", work.name, threads, digest,
                 digest == work.expected ? "as recorded" : "DIFFERS");
    }
  }
  return differences == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 2;
}
