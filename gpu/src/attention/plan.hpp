#pragma once

// cuDNN's fused attention, which keeps the scores in registers. NVIDIA's cudnn-frontend writes the
// graphs that cuDNN recognizes. It is optional, and slow to compile, so one file includes it.

#include <array>
#include <memory>

#include "cudnn_plan.hpp"

namespace troupe::gpu {

/// One pass of attention in bf16, without dropout, over as many keys as queries.
struct AttentionPass {
  /// The time is a multiple of this.
  static constexpr int64_t tile = 128;

  /// All but the first two are [batch, heads, time, features], aligned to 16 bytes in every row.
  enum Operand : uint8_t {
    lengths,     ///< Optional, i32 [batch, 1, 1, 1]. The time beyond them is padding.
    statistics,  ///< f32 [batch, heads, time, 1], contiguous: each query's log-sum-exp.
    query,
    key,
    value,
    out,
    grad_out,  ///< Only the backward pass has this and the rest.
    grad_query,
    grad_key,
    grad_value
  };

  std::array<Tensor, grad_value + 1> operands;
  bool causal = false;
  int64_t window = 0;
  float scale = 1;

  bool is_backward() const { return operands[grad_out].defined(); }
  int operand_count() const { return (is_backward() ? grad_value : out) + 1; }
  bool writes(int operand) const {
    return is_backward() ? operand > grad_out : operand == out || operand == statistics;
  }
};

class AttentionPlan {
 public:
  using Addresses = std::array<const void*, AttentionPass::grad_value + 1>;

  /// Whether this build has cudnn-frontend.
  static bool is_available();

  /// Takes the first deterministic engine that the heuristics offer. Throws if there is none,
  /// and `OutOfMemory` if that is the cause.
  AttentionPlan(const AttentionPass& pass, const CudnnTarget& target);

  int64_t workspace_bytes() const;
  void execute(cudnnHandle_t handle, const Addresses& addresses, void* workspace) const;

 private:
  struct Graph;
  std::shared_ptr<const Graph> graph_;
};

}  // namespace troupe::gpu
