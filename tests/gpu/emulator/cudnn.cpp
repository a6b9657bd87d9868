// cuDNN's backend API, for a graph of one two-dimensional convolution. Its heuristics first offer
// an engine that is not deterministic, and running that one is a failure.

#include <array>
#include <bit>
#include <cstring>
#include <map>

#include <cudnn_graph.h>

#include "capture.hpp"
#include "memory.hpp"
#include "numbers.hpp"

struct cudnnContext {
  int device;
  cudaStream_t stream = nullptr;
};

namespace troupe::emulator {
namespace {

using AttributeName = cudnnBackendAttributeName_t;

struct BackendDescriptor {
  cudnnBackendDescriptorType_t type;
  bool finalized = false;
  std::map<AttributeName, std::vector<int64_t>> numbers;  // Also the bits of pointers and floats.
  std::map<AttributeName, std::shared_ptr<const BackendDescriptor>> parts;

  int64_t number(AttributeName name) const { return numbers.at(name).at(0); }
  const BackendDescriptor& part(AttributeName name) const { return *parts.at(name); }
};

BackendDescriptor& descriptor_at(void* pointer) {
  return *static_cast<BackendDescriptor*>(pointer);
}

struct ImageTensor {
  explicit ImageTensor(const BackendDescriptor& tensor)
      : type(tensor.number(CUDNN_ATTR_TENSOR_DATA_TYPE) == CUDNN_DATA_BFLOAT16 ? CUDA_R_16BF
                                                                               : CUDA_R_32F),
        id(tensor.number(CUDNN_ATTR_TENSOR_UNIQUE_ID)),
        alignment(tensor.number(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT)),
        sizes(tensor.numbers.at(CUDNN_ATTR_TENSOR_DIMENSIONS)),
        strides(tensor.numbers.at(CUDNN_ATTR_TENSOR_STRIDES)) {}

  int64_t place(int64_t a, int64_t b, int64_t c, int64_t d) const {
    return a * strides[0] + b * strides[1] + c * strides[2] + d * strides[3];
  }
  int64_t count() const {
    return place(sizes[0] - 1, sizes[1] - 1, sizes[2] - 1, sizes[3] - 1) + 1;
  }

  cudaDataType type;
  int64_t id, alignment;
  std::vector<int64_t> sizes, strides;
};

class Convolution {
 public:
  enum Part : uint8_t { x, w, y };

  /// Throws `std::out_of_range` if an attribute is missing.
  explicit Convolution(const BackendDescriptor& pass) {
    const auto read = [&](Part part, AttributeName window, std::array<AttributeName, 3> names) {
      wanted = part;
      for (const AttributeName name : names) tensors.emplace_back(pass.part(name));
      const BackendDescriptor& settings = pass.part(window);
      padding_ = settings.numbers.at(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS);
      stride_ = settings.numbers.at(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES);
      dilation_ = settings.numbers.at(CUDNN_ATTR_CONVOLUTION_DILATIONS);
      correlates_ = settings.number(CUDNN_ATTR_CONVOLUTION_CONV_MODE) == CUDNN_CROSS_CORRELATION;
    };
    if (pass.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR) {
      read(y, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
           {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
            CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y});
    } else if (pass.type == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR) {
      read(x, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
           {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY});
    } else {
      read(w, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
           {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
            CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY});
    }
  }

  bool is_valid() const {
    const auto fits = [&](int d) {
      const int64_t span = (size(w, 2 + d) - 1) * dilation_[d] + 1;
      return size(y, 2 + d) == (size(x, 2 + d) + 2 * padding_[d] - span) / stride_[d] + 1;
    };
    return correlates_ && fits(0) && fits(1) && size(x, 0) == size(y, 0) &&
           size(w, 0) == size(y, 1) && size(x, 1) % size(w, 1) == 0 &&
           size(y, 1) % (size(x, 1) / size(w, 1)) == 0;
  }

  // Each term ties one element of each part together, and adds the product of two to the third.
  void run(const std::array<void*, 3>& data) const {
    std::array<std::vector<double>, 3> values;
    for (const Part part : {x, w, y}) {
      values[part].resize(tensors[part].count());
      for (int64_t i = 0; part != wanted && i < tensors[part].count(); ++i) {
        values[part][i] = read_number(data[part], tensors[part].type, i);
      }
    }
    const int64_t per_group = size(y, 1) / (size(x, 1) / size(w, 1));
    for (int64_t n = 0; n < size(y, 0); ++n) {
      for (int64_t k = 0; k < size(y, 1); ++k) {
        for (int64_t c = 0; c < size(w, 1); ++c) {
          add_plane({&values[x][tensors[x].place(n, k / per_group * size(w, 1) + c, 0, 0)],
                     &values[w][tensors[w].place(k, c, 0, 0)],
                     &values[y][tensors[y].place(n, k, 0, 0)]});
        }
      }
    }
    for (int64_t i = 0; i < tensors[wanted].count(); ++i) {
      write_number(data[wanted], tensors[wanted].type, i, values[wanted][i]);
    }
  }

  Part wanted = y;
  std::vector<ImageTensor> tensors;

 private:
  int64_t size(Part part, int d) const { return tensors[part].sizes[d]; }

  void add_plane(const std::array<double*, 3>& planes) const {
    for (int64_t tap = 0; tap < size(w, 2) * size(w, 3); ++tap) {
      const int64_t r = tap / size(w, 3);
      const int64_t s = tap % size(w, 3);
      for (int64_t p = 0; p < size(y, 2); ++p) {
        const int64_t row = p * stride_[0] + r * dilation_[0] - padding_[0];
        if (row < 0 || row >= size(x, 2)) continue;
        for (int64_t q = 0; q < size(y, 3); ++q) {
          const int64_t column = q * stride_[1] + s * dilation_[1] - padding_[1];
          if (column < 0 || column >= size(x, 3)) continue;
          const std::array term{planes[x] + tensors[x].place(0, 0, row, column),
                                planes[w] + tensors[w].place(0, 0, r, s),
                                planes[y] + tensors[y].place(0, 0, p, q)};
          *term[wanted] += *term[(wanted + 1) % 3] * *term[(wanted + 2) % 3];
        }
      }
    }
  }

  std::vector<int64_t> padding_, stride_, dilation_;
  bool correlates_ = false;
};

constexpr int64_t careless_engine = 0;

int64_t offer_engines(const BackendDescriptor& heuristics, void* const* configurations,
                      int64_t room) {
  const int64_t count = std::min<int64_t>(room, 2);
  for (int64_t i = 0; i < count; ++i) {
    BackendDescriptor engine{
        CUDNN_BACKEND_ENGINE_DESCRIPTOR, true, {{CUDNN_ATTR_ENGINE_GLOBAL_INDEX, {i}}}};
    engine.parts[CUDNN_ATTR_ENGINE_OPERATION_GRAPH] =
        heuristics.parts.at(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH);
    BackendDescriptor& configuration = descriptor_at(configurations[i]);
    configuration.parts[CUDNN_ATTR_ENGINECFG_ENGINE] = std::make_shared<BackendDescriptor>(engine);
    configuration.finalized = true;
  }
  return count;
}

}  // namespace
}  // namespace troupe::emulator

namespace emulator = troupe::emulator;

const char* cudnnGetErrorString(cudnnStatus_t /*status*/) { return "an error"; }

void cudnnGetLastErrorString(char* message, size_t room) {
  message[std::string_view(emulator::failure()).copy(message, room - 1)] = 0;
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  if (!emulator::may_create("a cuDNN handle")) return CUDNN_STATUS_NOT_INITIALIZED;
  *handle = new cudnnContext{emulator::current_device()};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t* descriptor) {
  *descriptor = new emulator::BackendDescriptor{type};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  delete &emulator::descriptor_at(descriptor);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t pointer,
                                       emulator::AttributeName name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* values) {
  emulator::BackendDescriptor& descriptor = emulator::descriptor_at(pointer);
  if (descriptor.finalized) return CUDNN_STATUS_BAD_PARAM;
  if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
    const auto& part = emulator::descriptor_at(*static_cast<void* const*>(values));
    descriptor.parts[name] = std::make_shared<emulator::BackendDescriptor>(part);
    return count == 1 && part.finalized ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_BAD_PARAM;
  }
  if (type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_VOID_PTR || type == CUDNN_TYPE_HANDLE) {
    descriptor.numbers[name].resize(count);
    std::memcpy(descriptor.numbers[name].data(), values, count * sizeof(int64_t));
  } else {
    int32_t value = 0;
    std::memcpy(&value, values, sizeof value);
    descriptor.numbers[name] = {value};
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t pointer) try {
  emulator::BackendDescriptor& descriptor = emulator::descriptor_at(pointer);
  if (descriptor.type == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR &&
      !emulator::Convolution(descriptor.part(CUDNN_ATTR_OPERATIONGRAPH_OPS)).is_valid()) {
    return CUDNN_STATUS_BAD_PARAM;
  }
  if (descriptor.type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR &&
      !emulator::may_create("a cuDNN plan")) {
    return CUDNN_STATUS_INTERNAL_ERROR;
  }
  descriptor.finalized = true;
  return CUDNN_STATUS_SUCCESS;
} catch (const std::out_of_range&) {
  return CUDNN_STATUS_BAD_PARAM;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t pointer,
                                       emulator::AttributeName name,
                                       cudnnBackendAttributeType_t /*type*/, int64_t room,
                                       int64_t* count, void* values) {
  const emulator::BackendDescriptor& descriptor = emulator::descriptor_at(pointer);
  if (!descriptor.finalized) return CUDNN_STATUS_NOT_INITIALIZED;
  *count = 1;
  if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS) {
    *count = emulator::offer_engines(descriptor, static_cast<void**>(values), room);
  } else if (name == CUDNN_ATTR_ENGINECFG_ENGINE) {
    emulator::descriptor_at(*static_cast<void**>(values)) = descriptor.part(name);
  } else if (name == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE) {
    *count = descriptor.number(CUDNN_ATTR_ENGINE_GLOBAL_INDEX) == emulator::careless_engine ? 1 : 0;
    *static_cast<cudnnBackendNumericalNote_t*>(values) = CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC;
  } else if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) {
    *static_cast<int64_t*>(values) = emulator::workspace_bytes;
  } else {
    return CUDNN_STATUS_NOT_SUPPORTED;
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t pack) {
  const auto& operands = emulator::descriptor_at(pack);
  if (!operands.finalized || handle->device != emulator::current_device())
    return CUDNN_STATUS_BAD_PARAM;
  const auto& engine = emulator::descriptor_at(plan)
                           .part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG)
                           .part(CUDNN_ATTR_ENGINECFG_ENGINE);
  if (engine.number(CUDNN_ATTR_ENGINE_GLOBAL_INDEX) == emulator::careless_engine) {
    emulator::fail("a convolution runs on an engine that is not deterministic");
  }
  const emulator::Convolution convolution(
      engine.part(CUDNN_ATTR_ENGINE_OPERATION_GRAPH).part(CUDNN_ATTR_OPERATIONGRAPH_OPS));

  void* workspace = std::bit_cast<void*>(operands.number(CUDNN_ATTR_VARIANT_PACK_WORKSPACE));
  std::vector<emulator::Access> accesses{{workspace, emulator::workspace_bytes, true}};
  std::array<void*, 3> data{};
  const std::vector<int64_t>& ids = operands.numbers.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  for (int part = 0; part < 3; ++part) {
    const emulator::ImageTensor& tensor = convolution.tensors[part];
    const auto position = std::ranges::find(ids, tensor.id) - ids.begin();
    data[part] = std::bit_cast<void*>(
        operands.numbers.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS).at(position));
    if (!emulator::is_aligned(data[part], tensor.alignment)) return CUDNN_STATUS_BAD_PARAM;
    accesses.push_back(
        {data[part], tensor.count() * emulator::bytes_of(tensor.type), part == convolution.wanted});
  }
  const auto run = [=] {
    emulator::poison(workspace, emulator::workspace_bytes);
    convolution.run(data);
  };
  return emulator::issue(emulator::lock_machine(), handle->stream,
                         {"a convolution", accesses, run}) == cudaSuccess
             ? CUDNN_STATUS_SUCCESS
             : CUDNN_STATUS_EXECUTION_FAILED;
}
