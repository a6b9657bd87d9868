#pragma once

// `TransformerKernels`' attention, as passes that cuDNN has plans for.

#include "troupe/tensor/fused.hpp"

namespace troupe::gpu {

bool has_flash_attention(const FlashAttentionArgs& args);
void flash_attention(const FlashAttentionArgs& args);
void flash_attention_backward(const FlashAttentionArgs& args, const Tensor& grad,
                              const AttentionInputs& grad_inputs);

}  // namespace troupe::gpu
