// Prints whether this processor's kernels give the recorded digests, on one thread and on three.

#include "cpu/digests.hpp"

#include "cpu/backend.hpp"
#include "cpu/simd/simd.hpp"

// oneDNN is left out of this program. It serves only processors with x86's bf16 instructions.
namespace troupe::cpu {
bool has_bf16() { return false; }
void primitive_matmul(const Tensor& /*out*/, const Tensor& /*a*/, const Tensor& /*b*/,
                      bool /*accumulate*/) {
  throw Error("matmul: built without oneDNN");
}
void primitive_convolution(const ConvolutionArgs& /*args*/) {
  throw Error("convolution: built without oneDNN");
}
}  // namespace troupe::cpu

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
