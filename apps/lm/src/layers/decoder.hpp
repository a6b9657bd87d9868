#pragma once

// The layers and costs that the model families share.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "layers/projection.hpp"
#include "layers/token_table.hpp"
#include "troupe/pipeline/model.hpp"

namespace troupe::lm {

/// Where the tokens at hand lie in their texts. By default each row of a batch is one whole text.
struct Layout {
  /// While generating, the number of earlier tokens, which are in the key-value cache.
  std::optional<int64_t> cached;
  /// For a packed batch: its `positions` and `lengths`.
  Tensor packed_positions;
  std::vector<int64_t> lengths;

  /// i64 [time], for `x` [batch, time, ...].
  Tensor positions(const Tensor& x) const;
};

/// One layer of a language model.
class DecoderLayer : public BatchLayer {
 public:
  explicit DecoderLayer(ModelConfig config) : config(std::move(config)) {}

  Batch forward(const Batch& input) override;

 protected:
  virtual Tensor apply(const Tensor& x, const Layout& layout) = 0;

  nn::Layer& add_norm(const char* name);
  nn::Layer& add_projection(const char* name, const Projection::Options& options);
  TokenTable& add_embedding(const char* name);

  /// Throws unless `ids` is [batch, time], and within the model's positions.
  void check_ids(const Tensor& ids, const Layout& layout) const;

  ModelConfig config;
};

/// Causal attention, with a key-value cache for generating.
class SelfAttention : public DecoderLayer {
 public:
  using DecoderLayer::DecoderLayer;

 protected:
  /// From a query, key and value of [batch, time, heads, head width] to [batch, time, heads * head
  /// width].
  Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value, const Layout& layout,
                std::optional<double> scale = {});

 private:
  /// Writing the same position twice does no harm, so a pass may be repeated.
  class Cache {
   public:
    /// Stores `x` [batch, heads, time, head width] at `position`, and returns the cache up to the
    /// end of `x`.
    Tensor extend(const Tensor& x, int64_t position);

   private:
    Tensor store_;
    int64_t length_ = 0;
  };

  Cache keys_, values_;
};

/// The last norm, and the logits. For a packed batch it gives the loss's sum and count instead.
class Head final : public DecoderLayer {
 public:
  Head(const ModelConfig& config, const char* norm) : DecoderLayer(config), norm_(add_norm(norm)) {}

  Batch forward(const Batch& input) override;

 protected:
  Tensor apply(const Tensor& x, const Layout& layout) override;

 private:
  nn::Layer& norm_;
  TokenTable& tokens_ =
      add_module<TokenTable>(std::string(head_module), config,
                             config.tied ? config.lora.embedding_tokens : config.lora.head_tokens);
};

/// Ties the head to the embedding, if the config says so.
void tie_tables(Model& model, const ModelConfig& config);

/// Sets a layer's prefix for parameter names, its cost and how its frozen weights are held. Under
/// LoRA it freezes all but the layer's adapters.
void describe(LayerSpec& layer, const ModelConfig& config, std::string prefix,
              int64_t multiplications_per_token);

// Multiplications per token.
int64_t attention_products(const ModelConfig& config);
int64_t mlp_products(const ModelConfig& config);
int64_t head_products(const ModelConfig& config);

/// An attention layer's cost beside its projections, as the number of multiplications per token
/// that would take a CPU as long. A model does not know its batches, so its default costs assume a
/// typical sequence length.
int64_t attention_overhead(const ModelConfig& config, int64_t sequence_length = 128);

}  // namespace troupe::lm
