#include "attention/pass.hpp"

#include <bit>

#include "attention/engines.hpp"
#include "attention/trial.hpp"
#include "layout.hpp"
#include "plan_cache.hpp"
#include "queue.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::gpu {
namespace {

using enum AttentionPass::Operand;

struct TriedPlan {
  explicit TriedPlan(const AttentionPass& pass) : plan(tried_plan(pass)) {}

  std::optional<AttentionPlan> plan;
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

  // The deterministic backward pass keeps every score's gradient in its workspace, in bf16. The
  // limit is rounded, so that it is the same for all GPUs of one kind.
  const Device device = x[query].device();
  const auto most_bytes =
      static_cast<int64_t>(std::bit_floor(Queue::current(device).gpu().total_bytes()) / 16);
  if (pass.is_backward() && 2 * x[statistics].numel() * x[key].size(2) > most_bytes) {
    const int dim = x[key].size(0) > 1 ? 0 : 1;
    const int64_t total = x[key].size(dim);
    if (total == 1) {
      report_unfused(pass,
                     "cuDNN's backward pass would need too much memory; use shorter sequences");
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
  static auto* const plans = new PlanCache<TriedPlan>("a cuDNN plan");
  Work work(device);
  const std::optional<AttentionPlan>& plan = plans->find(work, plan_key(pass), pass).plan;
  if (!plan) {
    run_unfused(pass);
  } else if (!work.is_rehearsal()) {
    run_fused(*plan, pass, empty({plan->workspace_bytes()}, {DType::u8, device}));
  }
}

}  // namespace troupe::gpu
