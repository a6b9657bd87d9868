#include "check.hpp"

#include "troupe/tensor/error.hpp"

namespace troupe::gpu {

void check(cudaError_t status, std::string_view operation) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, or a library would later take it for its own.
  throw Error("{}: CUDA failed: {}", operation, cudaGetErrorString(status));
}

}  // namespace troupe::gpu
