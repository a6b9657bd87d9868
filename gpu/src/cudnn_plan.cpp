#include "cudnn_plan.hpp"

#include <array>
#include <optional>

#include "layout.hpp"

namespace troupe::gpu {
namespace {

// cuDNN 9 marks the two attributes that take a handle as deprecated, but NVIDIA's own front end
// sets them wherever it has a GPU.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
// NOLINTBEGIN(clang-diagnostic-deprecated-declarations)
constexpr auto graph_handle = CUDNN_ATTR_OPERATIONGRAPH_HANDLE;
constexpr auto plan_handle = CUDNN_ATTR_EXECUTION_PLAN_HANDLE;
// NOLINTEND(clang-diagnostic-deprecated-declarations)
#pragma GCC diagnostic pop

/// What cuDNN calls a pass and its attributes.
struct PassNames {
  cudnnBackendDescriptorType_t type;
  cudnnBackendAttributeName_t alpha, beta, window;
  std::array<cudnnBackendAttributeName_t, 3> parts;
};

/// For each part that may be wanted.
constexpr std::array<PassNames, 3> pass_names{{
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
     {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
      CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY}},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
     {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
      CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY}},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
     {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
      CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y}},
}};

CudnnDescriptor describe_tensor(const Tensor& x, int64_t id, bool channels_last) {
  // cuDNN tells the layout by the strides, so those of dimensions of size 1 must fit it too.
  const int64_t row = x.size(3) * x.size(1);
  const Strides strides =
      channels_last ? Strides{x.size(2) * row, 1, row, x.size(1)} : contiguous_strides(x.shape());
  return CudnnDescriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE,
           x.dtype() == DType::bf16 ? CUDNN_DATA_BFLOAT16 : CUDNN_DATA_FLOAT)
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, x.shape())
      .set(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, strides)
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, id)
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, int64_t{std::min(alignment(x), 32U)})
      .finalize();
}

// The number of groups follows from the channels of the input and of the weight.
CudnnDescriptor describe_window(const Window& window) {
  const auto both = [&](int64_t WindowAxis::* field) {
    return Dims{window[0].*field, window[1].*field};
  };
  return CudnnDescriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
      .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
      .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
      .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, int64_t{2})
      .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64, both(&WindowAxis::padding))
      .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64, both(&WindowAxis::padding))
      .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64, both(&WindowAxis::dilation))
      .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64, both(&WindowAxis::stride))
      .finalize();
}

bool is_faithful(const CudnnDescriptor& configuration, DType dtype) {
  const CudnnDescriptor engine =
      configuration.parts(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1).at(0);
  std::array<cudnnBackendNumericalNote_t, CUDNN_NUMERICAL_NOTE_TYPE_COUNT> notes{};
  int64_t count = 0;
  check_cudnn(cudnnBackendGetAttribute(engine.get(), CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
                                       CUDNN_TYPE_NUMERICAL_NOTE, notes.size(), &count,
                                       notes.data()));
  return std::none_of(notes.begin(), notes.begin() + count, [&](cudnnBackendNumericalNote_t note) {
    return note == CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC ||
           note == CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS ||
           note == CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION ||
           (note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE && dtype == DType::f32);  // That is TF32.
  });
}

}  // namespace

void check_cudnn(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  std::array<char, 512> detail{};
  cudnnGetLastErrorString(detail.data(), detail.size());
  throw Error("cuDNN failed with {}: {}", cudnnGetErrorString(status), printable(detail.data()));
}

CudnnDescriptor::CudnnDescriptor(cudnnBackendDescriptorType_t type) {
  cudnnBackendDescriptor_t created = nullptr;
  check_cudnn(cudnnBackendCreateDescriptor(type, &created));
  descriptor_.reset(created, cudnnBackendDestroyDescriptor);
}

CudnnDescriptor& CudnnDescriptor::set(cudnnBackendAttributeName_t name,
                                      const CudnnDescriptor& part) {
  return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, parts_.emplace_back(part).get());
}

CudnnDescriptor& CudnnDescriptor::finalize() {
  check_cudnn(cudnnBackendFinalize(get()));
  return *this;
}

std::vector<CudnnDescriptor> CudnnDescriptor::parts(cudnnBackendAttributeName_t name,
                                                    cudnnBackendDescriptorType_t type,
                                                    int64_t count) const {
  std::vector<CudnnDescriptor> found;
  std::vector<cudnnBackendDescriptor_t> pointers(count);
  for (auto& pointer : pointers) {
    pointer = found.emplace_back(type).get();
    found.back().parts_.push_back(*this);
  }
  int64_t filled = 0;
  check_cudnn(cudnnBackendGetAttribute(get(), name, CUDNN_TYPE_BACKEND_DESCRIPTOR, count, &filled,
                                       static_cast<void*>(pointers.data())));
  found.erase(found.begin() + std::min(filled, count), found.end());
  return found;
}

CudnnDescriptor describe_convolution(const ConvolutionArgs& args, CudnnTarget target) {
  const PassNames& names = pass_names[args.wanted];
  CudnnDescriptor pass(names.type);
  for (int part = 0; part < 3; ++part) {
    pass.set(names.parts[part], describe_tensor(args.parts[part], part, args.channels_last));
  }
  pass.set(names.window, describe_window(args.window))
      .set(names.alpha, CUDNN_TYPE_FLOAT, 1.F)
      .set(names.beta, CUDNN_TYPE_FLOAT, 0.F)
      .finalize();

  CudnnDescriptor graph(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  if (target.handle != nullptr) graph.set(graph_handle, CUDNN_TYPE_HANDLE, target.handle);
  return graph.set(CUDNN_ATTR_OPERATIONGRAPH_OPS, pass).finalize();
}

CudnnDescriptor plan_convolution(const CudnnDescriptor& graph, DType dtype, CudnnTarget target) {
  constexpr int64_t most_engines = 64;
  std::optional<CudnnDescriptor> profile;
  if (!target.profile.empty()) {
    profile.emplace(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR)
        .set(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, target.profile)
        .finalize();
  }
  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    CudnnDescriptor heuristics(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    if (profile) heuristics.set(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, *profile);
    heuristics.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
        .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode);
    if (cudnnBackendFinalize(heuristics.get()) != CUDNN_STATUS_SUCCESS) continue;

    for (const CudnnDescriptor& configuration : heuristics.parts(
             CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, most_engines)) {
      if (!is_faithful(configuration, dtype)) continue;
      CudnnDescriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
      if (target.handle != nullptr) plan.set(plan_handle, CUDNN_TYPE_HANDLE, target.handle);
      if (profile) plan.set(CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, *profile);
      plan.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration);
      if (cudnnBackendFinalize(plan.get()) == CUDNN_STATUS_SUCCESS) return plan;
    }
  }
  throw Error("cuDNN has no deterministic engine for it in {}", dtype);
}

}  // namespace troupe::gpu
