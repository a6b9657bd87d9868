#pragma once

// The first and the last layer of a language model.

#include "layers/decoder.hpp"
#include "layers/token_table.hpp"

namespace troupe::lm {

class EmbeddingLayer final : public DecoderLayer {
 public:
  EmbeddingLayer(const ModelConfig& config, Conventions conventions, const EmbeddingSpec& spec);

 protected:
  Tensor apply(const Tensor& ids, const Layout& layout) override;

 private:
  EmbeddingSpec spec_;
  TokenTable& tokens_ = add_module<TokenTable>(spec_.tokens, config, config.lora.embedding_tokens);
  Tensor positions_;
};

/// The last norm, and the logits. For a packed batch it gives the loss's sum and count instead.
class HeadLayer final : public DecoderLayer {
 public:
  HeadLayer(const ModelConfig& config, Conventions conventions, const std::string& norm)
      : DecoderLayer(config, conventions), norm_(add_norm(norm, config.width)) {}

  Batch forward(const Batch& input) override;

 protected:
  Tensor apply(const Tensor& x, const Layout& layout) override;

 private:
  nn::Layer& norm_;
  TokenTable& tokens_ =
      add_module<TokenTable>(std::string(head_module), config,
                             config.tied ? config.lora.embedding_tokens : config.lora.head_tokens);
};

}  // namespace troupe::lm
