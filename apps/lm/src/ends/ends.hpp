#pragma once

// The first and the last layer of a language model.

#include "ends/token_table.hpp"
#include "layers/decoder.hpp"

namespace troupe::lm {

class EmbeddingLayer final : public DecoderLayer {
 public:
  EmbeddingLayer(const ModelConfig& config, Conventions conventions, const EmbeddingSpec& spec,
                 bool starts_tally);

 protected:
  Tensor apply(const Tensor& ids, const Layout& layout) override;

 private:
  EmbeddingSpec spec_;
  TokenTable& tokens_ = add_module<TokenTable>(spec_.tokens, config, config.lora.embedding_tokens);
  bool starts_tally_;
  Tensor positions_;
  Tensor down_;  // LoRA's A: [rank, vocabulary]
  Tensor up_;    // [width, rank]
};

struct HeadSpec {
  std::string norm;
  AdapterSize adapter;
  double router_loss = 0;  ///< As in `Architecture`.
  int64_t routers = 0;
};

/// The last norm, and the logits. For a packed batch it gives the loss's sum and count instead, and
/// then, if the sum has a part from the routers, that part.
class HeadLayer final : public DecoderLayer {
 public:
  HeadLayer(const ModelConfig& config, Conventions conventions, const HeadSpec& spec);

  Batch forward(const Batch& input) override;
  /// Gives the drawn tokens; see `Group`.
  Batch forward_cached(const Batch& input, std::any& cache) override;

 protected:
  Tensor apply(const Tensor& x, const Layout& layout) override;

 private:
  /// The normalized `x`, and beside it the result of an adapter's first matrix. So dropout is over
  /// before `logits`, which may run twice.
  Tensor features(const Tensor& x);
  Tensor logits(const Tensor& features) const;

  HeadSpec spec_;
  nn::Layer& norm_ = add_norm(spec_.norm, config.width);
  TokenTable& tokens_ =
      add_module<TokenTable>(std::string(head_module), config,
                             config.tied ? config.lora.embedding_tokens : config.lora.head_tokens);
  Tensor down_, up_;
};

}  // namespace troupe::lm
