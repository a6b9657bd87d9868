#include "attention/engines.hpp"

#include <atomic>

#include "cudnn_handle.hpp"
#include "kernels/kernels.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::gpu {

void run_fused(const AttentionPlan& plan, const AttentionPass& pass, const Tensor& workspace) {
  Work work(workspace.device());
  AttentionPlan::Addresses addresses{};
  for (int i = 0; i < pass.operand_count(); ++i) {
    addresses[i] = pass.writes(i) ? work.writes<std::byte>(pass.operands[i]).data
                                  : work.reads<std::byte>(pass.operands[i]).data;
  }
  CudnnHandle& cudnn = CudnnHandle::of(work);
  const std::scoped_lock lock(cudnn.mutex);
  check_cudnn(cudnnSetStream(cudnn.handle, work.stream()));
  plan.execute(cudnn.handle, addresses, work.writes<std::byte>(workspace).data);
}

// Those kernels keep a log-sum-exp in two parts.
void run_unfused(const AttentionPass& pass) {
  using enum AttentionPass::Operand;
  const auto& x = pass.operands;
  const Shape parts{x[query].size(0), x[query].size(1), x[query].size(2), 2};
  AttentionArgs args{.inputs = {x[query], x[key], x[value]},
                     .normalizers = zeros(parts, x[query].device()),
                     .causal = pass.causal,
                     .window = pass.window,
                     .scale = pass.scale};
  if (pass.is_backward()) {
    convert(args.normalizers.narrow(3, 0, 1), x[statistics]);
    attention_backward(args, x[grad_out], {x[grad_query], x[grad_key], x[grad_value]});
  } else {
    args.out = x[out];
    gpu::attention(args);
    convert(x[statistics], sum(args.normalizers, 3, true));
  }
}

void report_unfused(const AttentionPass& pass, std::string_view cause) {
  static std::atomic<bool> has_reported = false;
  if (has_reported.exchange(true)) return;
  const Tensor& queries = pass.operands[AttentionPass::query];
  fmt::print(stderr,
             "troupe: on {} with cuDNN {}, attention over {} tokens in heads of {} runs on "
             "Troupe's slower kernels, since {}\n",
             queries.device(), cudnnGetVersion(), queries.size(2), queries.size(3), cause);
}

}  // namespace troupe::gpu
