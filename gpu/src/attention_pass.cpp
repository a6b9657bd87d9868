#include "attention_pass.hpp"

#include <atomic>
#include <bit>
#include <cmath>
#include <future>
#include <optional>

#include "cudnn_handle.hpp"
#include "kernels/kernels.hpp"
#include "layout.hpp"
#include "queue.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::gpu {
namespace {

using enum AttentionPass::Operand;

/// With the kernels of attention.cu, which keep a log-sum-exp in two parts.
void run_unfused(const AttentionPass& pass) {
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

void run_fused(Work& work, const AttentionPlan& plan, const AttentionPass& pass) {
  AttentionPlan::Addresses addresses{};
  for (int i = 0; i < pass.operand_count(); ++i) {
    addresses[i] = pass.writes(i) ? work.writes<std::byte>(pass.operands[i]).data
                                  : work.reads<std::byte>(pass.operands[i]).data;
  }
  void* workspace = work.workspace(plan.workspace_bytes());
  CudnnHandle& cudnn = CudnnHandle::of(work);
  const std::scoped_lock lock(cudnn.mutex);
  check_cudnn(cudnnSetStream(cudnn.handle, work.stream()));
  plan.execute(cudnn.handle, addresses, workspace);
}

/// Runs a plan and Troupe's own kernels on the same random numbers, in the layouts of a pass.
class PlanTrial {
 public:
  explicit PlanTrial(const AttentionPass& like) : reference_(like) {
    const Tensor& queries = like.operands[query];
    const int64_t time = queries.size(2);
    Tensor ends = full({queries.size(0), 1, 1, 1}, time, {DType::i64, queries.device()});
    if (like.operands[lengths].defined()) {
      ends = time - 1 -
             arange(ends.size(0), ends.device()).view(ends.shape()) * (time / 3) / ends.size(0);
      reference_.operands[lengths] = ends.to(DType::i32);
    }
    is_real_ = arange(time, queries.device()).view({time, 1}) < ends;
    for (int i = statistics; i < like.operand_count(); ++i) {
      Tensor& x = reference_.operands[i] = with_layout_of(like.operands[i]);
      // Scores of about 1 in size, whatever the scale.
      const double size = i == query ? 1 / (like.scale * std::sqrt(queries.size(3))) : 1;
      x.copy_(where(is_real_, randn(x.shape(), x.device()) * (std::isfinite(size) ? size : 1), 0));
    }
    if (like.is_backward()) {
      AttentionPass forward = reference_;
      forward.operands[grad_out] = Tensor();
      run_unfused(forward);
    }
    run_unfused(reference_);
  }

  /// Whether each row of each result is within what rounding to bf16 explains.
  bool is_passed_by(const AttentionPlan& plan) const {
    AttentionPass tried = reference_;
    for (int i = statistics; i < tried.operand_count(); ++i) {
      if (tried.writes(i)) tried.operands[i] = with_layout_of(tried.operands[i]).copy_(NAN);
    }
    Work work(is_real_.device());
    run_fused(work, plan, tried);
    for (int i = statistics; i < tried.operand_count(); ++i) {
      if (!tried.writes(i)) continue;
      const Tensor expected = where(is_real_, reference_.operands[i], 0).to(DType::f32);
      const Tensor errors = sum(square(where(is_real_, tried.operands[i], 0) - expected), 3);
      const Tensor squares = sum(square(expected), 3);
      const double tolerance = i == statistics ? 0.002 : 0.05;
      const Tensor allowed = tolerance * tolerance * (squares + mean(squares)) + 1e-6;
      if (any(logical_not(errors <= allowed)).item<bool>()) return false;
    }
    return true;
  }

 private:
  static Tensor with_layout_of(const Tensor& x) {
    return {backend(x.device()).allocate(extent(x)), x.dtype(), x.shape(), x.strides()};
  }

  AttentionPass reference_;
  Tensor is_real_;  // [batch, 1, time, 1]: false in the padding.
};

void report_unfused(const AttentionPass& pass, std::string_view cause) {
  static std::atomic<bool> has_reported = false;
  if (has_reported.exchange(true)) return;
  fmt::print(stderr, "troupe: attention over {} runs on Troupe's slower kernels, since {}\n",
             pass.operands[query].shape(), cause);
}

std::optional<AttentionPlan> plan_for(const AttentionPass& pass) {
  const Device device = pass.operands[query].device();
  Work work(device);
  CudnnHandle& cudnn = CudnnHandle::of(work);
  const std::scoped_lock lock(cudnn.mutex);
  try {
    return AttentionPlan(pass, {.handle = cudnn.handle,
                                .architecture = Queue::current(device).gpu().architecture()});
  } catch (const std::exception& error) {
    report_unfused(pass, error.what());
    return {};
  }
}

/// Empty where Troupe's own kernels must stand in. The trial is also the plan's first run.
struct CheckedPlan : std::optional<AttentionPlan> {
  // On a thread and a stream of their own, since the caller may be rehearsing a graph.
  explicit CheckedPlan(const AttentionPass& pass)
      : optional(std::async(std::launch::async, make, pass).get()) {}

  static std::optional<AttentionPlan> make(const AttentionPass& pass) {
    const UseStream own(new_stream(pass.operands[query].device()));
    const UseRandomKey same_numbers(0);
    const NoGrad no_grad;
    std::optional<AttentionPlan> plan = plan_for(pass);
    if (plan && !PlanTrial(pass).is_passed_by(*plan)) {
      report_unfused(pass, "cuDNN's results differ from theirs; try another release of cuDNN");
      plan.reset();
    }
    return plan;
  }
};

std::vector<int64_t> plan_key(const AttentionPass& pass) {
  std::vector<int64_t> numbers{pass.causal ? 1 : 0, pass.window,
                               std::bit_cast<int32_t>(pass.scale)};
  for (const Tensor& x : pass.operands) {
    numbers.push_back(x.defined() ? 1 : 0);
    if (!x.defined()) continue;
    numbers.insert(numbers.end(), x.shape().begin(), x.shape().end());
    numbers.insert(numbers.end(), x.strides().begin(), x.strides().end());
  }
  return numbers;
}

/// The records, or for dimension 1 the groups of heads, [first, last) of `total`.
AttentionPass part_of(AttentionPass pass, int dim, int64_t first, int64_t last, int64_t total) {
  for (int i = dim == 0 ? lengths : statistics; i < pass.operand_count(); ++i) {
    Tensor& x = pass.operands[i];
    if (x.defined()) x = x.slice(dim, x.size(dim) / total * first, x.size(dim) / total * last);
  }
  if (Tensor& ends = pass.operands[lengths]; ends.defined() && alignment(ends) < 16)
    ends = ends.clone();
  return pass;
}

}  // namespace

void run_attention_pass(AttentionPass pass) {
  auto& x = pass.operands;
  if (pass.window >= x[query].size(2)) pass.window = 0;

  // The deterministic backward pass keeps every score's gradient in its workspace, in bf16.
  constexpr int64_t most_scores = 1 << 30;
  if (pass.is_backward() && x[statistics].numel() * x[key].size(2) > most_scores) {
    const int dim = x[key].size(0) > 1 ? 0 : 1;
    const int64_t total = x[key].size(dim);
    if (total == 1) {
      run_unfused(pass);
      return;
    }
    run_attention_pass(part_of(pass, dim, 0, total / 2, total));
    run_attention_pass(part_of(pass, dim, total / 2, total, total));
    return;
  }

  // cuDNN looks at the strides of these even along dimensions of size 1.
  for (const int i : {lengths, statistics}) {
    if (!x[i].defined()) continue;
    x[i] = {x[i].storage(), x[i].dtype(), x[i].shape(), contiguous_strides(x[i].shape()),
            x[i].offset()};
  }
  static auto* const plans = new PlanCache<CheckedPlan>("a cuDNN plan");
  Work work(x[query].device());
  const CheckedPlan& plan = plans->find(work, plan_key(pass), pass);
  if (!plan) {
    run_unfused(pass);
  } else if (!work.is_rehearsal()) {
    run_fused(work, *plan, pass);
  }
}

}  // namespace troupe::gpu
