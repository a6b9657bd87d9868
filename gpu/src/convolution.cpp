#include "convolution.hpp"

#include "cudnn_handle.hpp"
#include "layout.hpp"

namespace troupe::gpu {
namespace {

struct ConvolutionPlan : RunnablePlan {
  ConvolutionPlan(const ConvolutionArgs& args, CudnnTarget target)
      : plan(plan_convolution(describe_convolution(args, target), args.parts[0].dtype(), target)) {
    int64_t count = 0;
    check_cudnn(cudnnBackendGetAttribute(plan.get(), CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
                                         CUDNN_TYPE_INT64, 1, &count, &workspace_bytes));
  }

  CudnnDescriptor plan;
  int64_t workspace_bytes = 0;
};

std::vector<int64_t> key_of(const ConvolutionArgs& args) {
  std::vector<int64_t> key{args.wanted, static_cast<int64_t>(args.parts[0].dtype()),
                           args.channels_last ? 1 : 0};
  for (const Tensor& part : args.parts) {
    for (const int64_t size : part.shape()) key.push_back(size);
    key.push_back(alignment(part));
  }
  for (const WindowAxis& along : args.window) {
    for (const int64_t value : {along.stride, along.padding, along.dilation}) key.push_back(value);
  }
  return key;
}

}  // namespace

void convolution(const ConvolutionArgs& args) try {
  static auto* const plans = new PlanCache<ConvolutionPlan>("a cuDNN plan");
  Work work(args.parts[0].device());
  CudnnHandle& cudnn = CudnnHandle::of(work);
  const std::scoped_lock lock(cudnn.mutex);
  const ConvolutionPlan& plan =
      plans->find_to_run(work, key_of(args), args, CudnnTarget{cudnn.handle});
  if (work.is_skipped()) return;

  std::array<const void*, 3> addresses{};
  for (int part = 0; part < 3; ++part) {
    addresses[part] = part == args.wanted ? work.writes<std::byte>(args.parts[part]).data
                                          : work.reads<std::byte>(args.parts[part]).data;
  }
  CudnnDescriptor operands(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  operands.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, Dims{0, 1, 2})
      .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, addresses)
      .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR,
           work.workspace(plan.workspace_bytes))
      .finalize();
  check_cudnn(cudnnSetStream(cudnn.handle, work.stream()));
  check_cudnn(cudnnBackendExecute(cudnn.handle, plan.plan.get(), operands.get()));
} catch (const OutOfMemory&) {
  throw;
} catch (const Error& error) {
  throw Error("convolution of {} with the weight {}: {}",
              args.parts[ConvolutionArgs::input].shape(),
              args.parts[ConvolutionArgs::weight].shape(), error.what());
}

}  // namespace troupe::gpu
