#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include <cudnn_graph.h>

#include "machine.hpp"

namespace troupe::emulator {

using AttributeName = cudnnBackendAttributeName_t;

/// Asking for an attribute that is missing throws `std::out_of_range`.
struct BackendDescriptor {
  cudnnBackendDescriptorType_t type;
  bool finalized = false;
  std::map<AttributeName, std::vector<int64_t>> numbers;  // Also the bits of pointers and floats.
  std::map<AttributeName, std::vector<std::shared_ptr<const BackendDescriptor>>> parts;
  bool has_run = false;

  int64_t number(AttributeName name) const { return numbers.at(name).at(0); }
  bool flag(AttributeName name) const { return numbers.contains(name) && number(name) != 0; }
  const BackendDescriptor& part(AttributeName name) const { return *parts.at(name).at(0); }
};

/// A tensor of four dimensions.
struct CudnnTensor {
  explicit CudnnTensor(const BackendDescriptor& tensor)
      : type(static_cast<cudnnDataType_t>(tensor.number(CUDNN_ATTR_TENSOR_DATA_TYPE))),
        id(tensor.number(CUDNN_ATTR_TENSOR_UNIQUE_ID)),
        alignment(tensor.number(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT)),
        is_virtual(tensor.flag(CUDNN_ATTR_TENSOR_IS_VIRTUAL)),
        is_by_value(tensor.flag(CUDNN_ATTR_TENSOR_IS_BY_VALUE)),
        sizes(tensor.numbers.at(CUDNN_ATTR_TENSOR_DIMENSIONS)),
        strides(tensor.numbers.at(CUDNN_ATTR_TENSOR_STRIDES)) {
    sizes.resize(4, 1);
    strides.resize(4, 1);
  }

  int64_t place(int64_t a, int64_t b, int64_t c, int64_t d) const {
    return a * strides[0] + b * strides[1] + c * strides[2] + d * strides[3];
  }
  int64_t count() const {
    return place(sizes[0] - 1, sizes[1] - 1, sizes[2] - 1, sizes[3] - 1) + 1;
  }
  /// As numbers.hpp names it.
  cudaDataType number_type() const {
    if (type == CUDNN_DATA_BFLOAT16) return CUDA_R_16BF;
    return type == CUDNN_DATA_INT32 ? CUDA_R_32I : CUDA_R_32F;
  }

  cudnnDataType_t type;
  int64_t id, alignment;
  bool is_virtual, is_by_value;
  std::vector<int64_t> sizes, strides;
};

/// Gives the address of a tensor, after checking it and noting the access.
using Binder = std::function<void*(const CudnnTensor& tensor, bool writes)>;

/// What an operation graph stands for.
struct CudnnWork {
  const char* name;
  int64_t workspace_bytes;
  /// Takes the addresses, and gives the arithmetic.
  std::function<std::function<void()>(const Binder& address_of)> bind;
};

/// Both throw `std::out_of_range` for a graph that is wrong.
CudnnWork convolution_work(const BackendDescriptor& pass);
CudnnWork fused_work(const BackendDescriptor& graph);

}  // namespace troupe::emulator
