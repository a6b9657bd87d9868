#pragma once

#include <cstdint>
#include <string_view>

#include "troupe/lm/config.hpp"
#include "troupe/tensor/module.hpp"

namespace troupe::lm {

/// A linear layer that LoRA may adapt. Its weight is [in, out] in a GPT-2, and [out, in] elsewhere.
class Projection final : public nn::Layer {
 public:
  struct Options {
    int64_t in = 0;
    int64_t out = 0;
    bool biased = false;
    double deviation = 0;
  };

  Projection(const ModelConfig& config, std::string_view name, const Options& options);

  Tensor forward(const Tensor& x) override;

 private:
  bool transposed_;
  Lora lora_;
  Tensor weight_;
  Tensor bias_;
  Tensor down_;  // [rank, in]
  Tensor up_;    // [out, rank]
};

}  // namespace troupe::lm
