#pragma once

// Stands in for gpu/src/nvcc/kernel_language.hpp, so that a C++ compiler can build the kernels.

#include <array>
#include <type_traits>

#include "kernel_calls.hpp"
#include "work.hpp"

#undef __shared__
#define __shared__ static  // One block runs at a time.

namespace troupe::gpu {

inline int64_t within(int64_t index, int64_t size) {
  if (index < 0 || index >= size) emulator::overrun(index, size);
  return index;
}

template <class T, int Size>
class Shared {
 public:
  T load(int i) {
    history_[within(i, Size)].note(false);
    return items_[i];
  }
  void store(int i, const T& value) {
    history_[within(i, Size)].note(true);
    items_[i] = value;
  }

 private:
  std::array<T, Size> items_;
  std::array<emulator::SharedHistory, Size> history_;
};

template <class... Parameters>
cudaError_t start_kernel(const Work& work, const char* name, void (*kernel)(Parameters...),
                         dim3 blocks, dim3 threads, std::type_identity_t<Parameters>... arguments) {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...));
  std::vector<emulator::Access> accesses;
  for (const auto& [bytes, writes] : work.accesses())
    accesses.push_back({bytes.data, bytes.size, writes});
  return emulator::launch_kernel(name, work.stream(), blocks, threads, std::move(accesses),
                                 [=] { kernel(arguments...); });
}

}  // namespace troupe::gpu
