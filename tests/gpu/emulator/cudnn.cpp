// cuDNN's backend API. Its heuristics first offer an engine that is not deterministic, and running
// that one is a failure.

#include <bit>
#include <cstring>
#include <span>
#include <stdexcept>

#include "capture.hpp"
#include "cudnn_descriptor.hpp"
#include "memory.hpp"
#include "numbers.hpp"
#include "settings.hpp"

struct cudnnContext {
  int device;
  cudaStream_t stream = nullptr;
};

namespace troupe::emulator {
namespace {

BackendDescriptor& descriptor_at(void* pointer) {
  return *static_cast<BackendDescriptor*>(pointer);
}

CudnnWork work_of(const BackendDescriptor& graph) {
  const auto& operations = graph.parts.at(CUDNN_ATTR_OPERATIONGRAPH_OPS);
  return operations.size() == 1 ? convolution_work(*operations[0]) : fused_work(graph);
}

const BackendDescriptor& engine_of(const BackendDescriptor& plan) {
  return plan.part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG).part(CUDNN_ATTR_ENGINECFG_ENGINE);
}

/// Of one value of an attribute.
size_t size_of(cudnnBackendAttributeType_t type) {
  if (type == CUDNN_TYPE_BOOLEAN || type == CUDNN_TYPE_CHAR) return 1;
  const bool is_wide = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_VOID_PTR ||
                       type == CUDNN_TYPE_HANDLE || type == CUDNN_TYPE_DOUBLE;
  return is_wide ? 8 : 4;
}

constexpr int64_t careless_engine = 0;

int64_t offer_engines(const BackendDescriptor& heuristics, void* const* configurations,
                      int64_t room) {
  if (configurations == nullptr) return 2;
  const int64_t count = std::min<int64_t>(room, 2);
  for (int64_t i = 0; i < count; ++i) {
    BackendDescriptor engine{
        CUDNN_BACKEND_ENGINE_DESCRIPTOR, true, {{CUDNN_ATTR_ENGINE_GLOBAL_INDEX, {i}}}};
    engine.parts[CUDNN_ATTR_ENGINE_OPERATION_GRAPH] =
        heuristics.parts.at(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH);
    BackendDescriptor& configuration = descriptor_at(configurations[i]);
    configuration.parts[CUDNN_ATTR_ENGINECFG_ENGINE] = {
        std::make_shared<BackendDescriptor>(engine)};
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

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
  *stream = handle->stream;
  return CUDNN_STATUS_SUCCESS;
}

// From 9.13 on, the front end writes some graphs as one operation, which is not emulated.
size_t cudnnGetVersion() { return 91200; }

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
    descriptor.parts[name].clear();
    for (void* each : std::span(static_cast<void* const*>(values), count)) {
      const auto& part = emulator::descriptor_at(each);
      if (!part.finalized) return CUDNN_STATUS_BAD_PARAM;
      descriptor.parts[name].push_back(std::make_shared<emulator::BackendDescriptor>(part));
    }
    return CUDNN_STATUS_SUCCESS;
  }
  const size_t size = emulator::size_of(type);
  descriptor.numbers[name].assign(count, 0);
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(&descriptor.numbers[name][i], static_cast<const std::byte*>(values) + i * size,
                size);
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t pointer) try {
  emulator::BackendDescriptor& descriptor = emulator::descriptor_at(pointer);
  if (descriptor.type == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR) emulator::work_of(descriptor);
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
  int64_t ignored = 0;
  if (count == nullptr) count = &ignored;
  *count = 1;
  if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS) {
    *count = emulator::offer_engines(descriptor, static_cast<void**>(values), room);
  } else if (name == CUDNN_ATTR_ENGINECFG_ENGINE) {
    emulator::descriptor_at(*static_cast<void**>(values)) = descriptor.part(name);
  } else if (name == CUDNN_ATTR_ENGINE_GLOBAL_INDEX) {
    *static_cast<int64_t*>(values) = descriptor.number(name);
  } else if (name == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE) {
    *count = descriptor.number(CUDNN_ATTR_ENGINE_GLOBAL_INDEX) == emulator::careless_engine ? 1 : 0;
    if (values != nullptr && *count > 0)
      *static_cast<cudnnBackendNumericalNote_t*>(values) = CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC;
  } else if (name == CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE || name == CUDNN_ATTR_ENGINECFG_KNOB_CHOICES) {
    *count = 0;
  } else if (name == CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED) {
    *static_cast<int32_t*>(values) = 0;
  } else if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE ||
             name == CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE) {
    const auto& engine = name == CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE
                             ? descriptor.part(CUDNN_ATTR_ENGINECFG_ENGINE)
                             : emulator::engine_of(descriptor);
    *static_cast<int64_t*>(values) =
        emulator::work_of(engine.part(CUDNN_ATTR_ENGINE_OPERATION_GRAPH)).workspace_bytes;
  } else {
    return CUDNN_STATUS_NOT_SUPPORTED;
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t pack) try {
  const auto& operands = emulator::descriptor_at(pack);
  if (!operands.finalized || handle->device != emulator::current_device())
    return CUDNN_STATUS_BAD_PARAM;
  const auto& engine = emulator::engine_of(emulator::descriptor_at(plan));
  const emulator::CudnnWork work =
      emulator::work_of(engine.part(CUDNN_ATTR_ENGINE_OPERATION_GRAPH));
  if (engine.number(CUDNN_ATTR_ENGINE_GLOBAL_INDEX) == emulator::careless_engine) {
    emulator::fail(work.name + std::string(" runs on an engine that is not deterministic"));
  }
  emulator::note_run(emulator::descriptor_at(plan).has_run, "a cuDNN plan", handle->stream);

  void* workspace = std::bit_cast<void*>(operands.number(CUDNN_ATTR_VARIANT_PACK_WORKSPACE));
  std::vector<emulator::Access> accesses{{workspace, work.workspace_bytes, true}};
  const std::vector<int64_t>& ids = operands.numbers.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  const auto arithmetic = work.bind([&](const emulator::CudnnTensor& tensor, bool writes) {
    void* data = std::bit_cast<void*>(operands.numbers.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS)
                                          .at(std::ranges::find(ids, tensor.id) - ids.begin()));
    if (tensor.is_by_value) return data;
    if (!emulator::is_aligned(data, tensor.alignment)) throw std::out_of_range("misaligned");
    accesses.push_back({data, tensor.count() * emulator::bytes_of(tensor.number_type()), writes});
    return data;
  });
  const auto run = [=, bytes = work.workspace_bytes] {
    const bool is_disturbed = emulator::attention_fault() == emulator::AttentionFault::workspace &&
                              *static_cast<const char*>(workspace) != 0;
    emulator::poison(workspace, bytes);
    arithmetic();
    for (const emulator::Access& access : accesses) {
      if (is_disturbed && access.writes) *static_cast<char*>(const_cast<void*>(access.data)) ^= 1;
    }
  };
  return emulator::issue(emulator::lock_machine(), handle->stream, {work.name, accesses, run}) ==
                 cudaSuccess
             ? CUDNN_STATUS_SUCCESS
             : CUDNN_STATUS_EXECUTION_FAILED;
} catch (const std::out_of_range&) {
  return CUDNN_STATUS_BAD_PARAM;
}
