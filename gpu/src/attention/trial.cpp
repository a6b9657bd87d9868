#include "attention/trial.hpp"

#include <cmath>
#include <future>

#include "attention/engines.hpp"
#include "cudnn_handle.hpp"
#include "layout.hpp"
#include "queue.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::gpu {
namespace {

using enum AttentionPass::Operand;

/// What Troupe's own kernels make of random numbers, in the layouts of a pass.
class PlanTrial {
 public:
  /// With padding, the records' lengths rise evenly from `shortest`.
  PlanTrial(const AttentionPass& like, int64_t shortest) : reference_(like) {
    const Tensor& queries = like.operands[query];
    const int64_t records = queries.size(0);
    const int64_t time = queries.size(2);
    const Tensor positions = arange(records, queries.device()).view({records, 1, 1, 1});
    const Tensor ends = shortest + positions * ((time - shortest) / records);
    if (like.operands[lengths].defined()) reference_.operands[lengths] = ends.to(DType::i32);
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

  /// Null if the plan comes close, with the same bits in a clean workspace as in a dirty one.
  const char* fault_of(const AttentionPlan& plan) const {
    const AttentionPass clean = results_of(plan, 0);
    const AttentionPass dirty = results_of(plan, 0xFF);
    for (int i = statistics; i < clean.operand_count(); ++i) {
      if (!clean.writes(i)) continue;
      const Tensor result = real_part(clean, i);
      const Tensor expected = real_part(reference_, i);
      const Tensor squares = sum(square(expected), 3);
      const double tolerance = i == statistics ? 0.002 : 0.05;  // For each row.
      const Tensor allowed = tolerance * tolerance * (squares + mean(squares)) + 1e-6;
      const Tensor is_off = logical_not(sum(square(result - expected), 3) <= allowed);
      if (any(is_off).item<bool>()) return "cuDNN's results differ from theirs";
      if (any(result != real_part(dirty, i)).item<bool>()) return "cuDNN's bits vary between runs";
    }
    return nullptr;
  }

 private:
  static Tensor with_layout_of(const Tensor& x) {
    return {backend(x.device()).allocate(extent(x)), x.dtype(), x.shape(), x.strides()};
  }

  Tensor real_part(const AttentionPass& pass, int operand) const {
    return where(is_real_, pass.operands[operand], 0).to(DType::f32);
  }

  AttentionPass results_of(const AttentionPlan& plan, int workspace_byte) const {
    AttentionPass tried = reference_;
    for (int i = statistics; i < tried.operand_count(); ++i) {
      if (tried.writes(i)) tried.operands[i] = with_layout_of(tried.operands[i]).copy_(NAN);
    }
    run_fused(plan, tried,
              full({plan.workspace_bytes()}, workspace_byte, {DType::u8, is_real_.device()}));
    return tried;
  }

  AttentionPass reference_;
  Tensor is_real_;  // [batch, 1, time, 1]: false in the padding.
};

/// The shortest record of each trial: padded records fill over half of their rows, but for the
/// shortest rows.
std::vector<int64_t> trial_lengths(const AttentionPass& pass) {
  const int64_t time = pass.operands[query].size(2);
  if (!pass.operands[lengths].defined()) return {time};
  return {time, time == AttentionPass::tile ? 1 : time / 2 + 1};
}

// A lack of memory must not decide which kernels run, since they differ in their bits.
std::optional<AttentionPlan> offered_plan(const AttentionPass& pass) try {
  const Device device = pass.operands[query].device();
  const int architecture = Queue::current(device).gpu().architecture();
  if (pass.is_backward() && architecture / 10 == 12) {
    throw Error("cuDNN's backward pass is not known to be deterministic on this kind of GPU");
  }
  Work work(device);
  CudnnHandle& cudnn = CudnnHandle::of(work);
  const std::scoped_lock lock(cudnn.mutex);
  return AttentionPlan(pass, {.handle = cudnn.handle, .architecture = architecture});
} catch (const OutOfMemory&) {
  throw;
} catch (const std::runtime_error& error) {
  report_unfused(pass, error.what());
  return {};
}

}  // namespace

// On a thread and a stream of its own, which no rehearsal holds back.
std::optional<AttentionPlan> tried_plan(const AttentionPass& pass) {
  const auto try_out = [&]() -> std::optional<AttentionPlan> {
    const UseStream own(new_stream(pass.operands[query].device()));
    const UseRandomKey same_numbers(0);
    const NoGrad no_grad;
    std::optional<AttentionPlan> plan = offered_plan(pass);
    if (!plan) return {};
    for (const int64_t shortest : trial_lengths(pass)) {
      if (const char* fault = PlanTrial(pass, shortest).fault_of(*plan)) {
        report_unfused(pass, fmt::format("{}; try another release of cuDNN", fault));
        return {};
      }
    }
    return plan;
  };
  return std::async(std::launch::async, try_out).get();
}

}  // namespace troupe::gpu
