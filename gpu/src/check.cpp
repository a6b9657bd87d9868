#include "check.hpp"

#include "troupe/tensor/error.hpp"

namespace troupe::gpu {

void check(cudaError_t status, std::string_view operation) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or a library would later take this error for its own.
  throw Error("{}: CUDA failed: {}", operation, cudaGetErrorString(status));
}

}  // namespace troupe::gpu
