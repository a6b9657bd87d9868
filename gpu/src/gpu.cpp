#include "gpu.hpp"

#include "check.hpp"
#include "fault.hpp"

namespace troupe::gpu {

Gpu::Gpu(int index) : index_(index) {
  const auto attribute = [index](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, index), "asking about a GPU");
    return value;
  };
  if (const int major = attribute(cudaDevAttrComputeCapabilityMajor); major < 8) {
    throw InputError("{} has compute capability {}.{}, and Troupe needs 8.0 or later; use cpu",
                     device(), major, attribute(cudaDevAttrComputeCapabilityMinor));
  }
  processors_ = attribute(cudaDevAttrMultiProcessorCount);
}

BlockPtr Gpu::new_fault(const Lane& lane) {
  BlockPtr block = pinned_memory_.allocate(sizeof(Fault), lane);
  new (block->data()) Fault;
  return block;
}

}  // namespace troupe::gpu
