#pragma once

// Tensors that other processes of this machine read in place, through CUDA's IPC handles.

#include "troupe/tensor/backend.hpp"

namespace troupe::gpu {

ExportedTensor export_tensor(const Tensor& x);
bool import_tensor(const Tensor& out, const std::string& handle);

}  // namespace troupe::gpu
