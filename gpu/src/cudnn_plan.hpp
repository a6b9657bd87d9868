#pragma once

#include <memory>
#include <span>
#include <type_traits>
#include <vector>

#include <cudnn_graph.h>

#include "troupe/tensor/fused.hpp"

namespace troupe::gpu {

void check_cudnn(cudnnStatus_t status);

/// An object of cuDNN's backend API. Its copies are the same object.
class CudnnDescriptor {
 public:
  explicit CudnnDescriptor(cudnnBackendDescriptorType_t type);

  cudnnBackendDescriptor_t get() const { return descriptor_.get(); }

  /// From a value, or an array of them, of the C type that `type` stands for.
  template <class T>
  CudnnDescriptor& set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                       const T& value) {
    if constexpr (requires { value.begin(); }) {
      check_cudnn(cudnnBackendSetAttribute(get(), name, type, value.size(),
                                           static_cast<const void*>(&*value.begin())));
    } else {
      check_cudnn(cudnnBackendSetAttribute(get(), name, type, 1, static_cast<const void*>(&value)));
    }
    return *this;
  }
  /// Keeps `part` alive.
  CudnnDescriptor& set(cudnnBackendAttributeName_t name, const CudnnDescriptor& part);
  CudnnDescriptor& finalize();

  /// Has cuDNN fill in up to `count` new descriptors.
  std::vector<CudnnDescriptor> parts(cudnnBackendAttributeName_t name,
                                     cudnnBackendDescriptorType_t type, int64_t count) const;

 private:
  std::vector<CudnnDescriptor> parts_;
  std::shared_ptr<void> descriptor_;
};

/// The GPU that a plan is for: a real GPU's handle, or else its properties in JSON, with which
/// cuDNN can plan on a machine without a GPU.
struct CudnnTarget {
  cudnnHandle_t handle = nullptr;
  std::string_view profile;
  int architecture = 0;  ///< The compute capability, as 90.
};

/// The finalized graph of one convolution. A tensor's id is its position in `args.parts`.
CudnnDescriptor describe_convolution(const ConvolutionArgs& args, CudnnTarget target);

/// The plan for the first engine that the heuristics offer which is deterministic and keeps the
/// precision of `dtype`. No engine is timed, since the choice must be the same in every run too.
CudnnDescriptor plan_convolution(const CudnnDescriptor& graph, DType dtype, CudnnTarget target);

}  // namespace troupe::gpu
