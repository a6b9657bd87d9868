#include "gpu.hpp"

#include "check.hpp"
#include "fault.hpp"
#include "scopes.hpp"

namespace troupe::gpu {

Gpu::Gpu(int index) : index_(index) {
  const auto attribute = [index](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, index), "asking about a GPU");
    return value;
  };
  architecture_ = 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                  attribute(cudaDevAttrComputeCapabilityMinor);
  if (architecture_ < 80) {
    throw InputError("{} has compute capability {}.{}, and Troupe needs 8.0 or later; use cpu",
                     device(), architecture_ / 10, architecture_ % 10);
  }
  processors_ = attribute(cudaDevAttrMultiProcessorCount);
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "asking about a GPU");
  total_bytes_ = properties.totalGlobalMem;
}

void Gpu::enable_peer_access(int peer) {
  const std::scoped_lock lock(peers_mutex_);
  if (!peers_.insert(peer).second) return;
  const UseDevice use(index_);
  // Without it, as between GPUs that are not connected, the driver copies through the host.
  if (cudaDeviceEnablePeerAccess(peer, 0) != cudaSuccess) cudaGetLastError();
}

BlockPtr Gpu::new_fault(const Lane& lane) {
  BlockPtr block = pinned_memory_.allocate(sizeof(Fault), lane);
  new (block->data()) Fault;
  return block;
}

}  // namespace troupe::gpu
