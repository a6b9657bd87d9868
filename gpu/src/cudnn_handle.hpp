#pragma once

#include <mutex>

#include "cudnn_plan.hpp"
#include "plan_cache.hpp"

namespace troupe::gpu {

/// Only one thread at a time may use a handle. Like its device's context, it is never destroyed.
struct CudnnHandle {
  CudnnHandle() { check_cudnn(cudnnCreate(&handle)); }

  static CudnnHandle& of(Work& work) {
    static auto* const handles = new PlanCache<CudnnHandle>("a cuDNN handle");
    return handles->find(work, {});
  }

  cudnnHandle_t handle = nullptr;
  std::mutex mutex;
};

}  // namespace troupe::gpu
