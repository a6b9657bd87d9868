#pragma once

#include <string_view>

#include <cuda_runtime_api.h>

namespace troupe::gpu {

/// Throws an `Error` that names `operation`, unless the call succeeded.
void check(cudaError_t status, std::string_view operation);

}  // namespace troupe::gpu
