#pragma once

// What the families share.

#include <cstdint>
#include <optional>
#include <string>

#include "models/projection.hpp"
#include "troupe/pipeline/model.hpp"

namespace troupe::lm {

/// While generating, how many tokens came before the ones at hand. Otherwise nothing.
using Position = std::optional<int64_t>;

/// One layer of a language model.
class DecoderLayer : public BatchLayer {
 public:
  explicit DecoderLayer(ModelConfig config) : config(std::move(config)) {}

  Batch forward(const Batch& input) final;

 protected:
  virtual Tensor apply(const Tensor& x, Position position) = 0;

  nn::Layer& add_norm(const char* name);
  nn::Layer& add_projection(const char* name, const Projection::Options& options);
  Tensor add_table(const char* name, int64_t rows);

  /// Throws unless `ids` is [batch, time], and within the model's positions.
  void check_ids(const Tensor& ids, Position position) const;

  ModelConfig config;
};

/// Causal attention, which remembers keys and values while generating.
class SelfAttention : public DecoderLayer {
 public:
  using DecoderLayer::DecoderLayer;

 protected:
  /// From three of [batch, time, heads, head width] to [batch, time, heads * head width].
  Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value, Position position,
                std::optional<double> scale = {});

 private:
  /// Writing the same position twice does no harm, so a pass may be repeated.
  class Cache {
   public:
    /// Stores `x` [batch, heads, time, head width] at `position`, and gives all up to its end.
    Tensor extend(const Tensor& x, int64_t position);

   private:
    Tensor store_;
    int64_t length_ = 0;
  };

  Cache keys_, values_;
};

/// The last norm, and the logits.
class Head final : public DecoderLayer {
 public:
  Head(const ModelConfig& config, const char* norm) : DecoderLayer(config), norm_(add_norm(norm)) {}

 protected:
  Tensor apply(const Tensor& x, Position position) override;

 private:
  nn::Layer& norm_;
  Tensor tokens_ = add_table("lm_head.weight", config.vocabulary);
};

/// Gives a layer its names' prefix and its cost, and under LoRA freezes all but its adapters.
void describe(LayerSpec& layer, const ModelConfig& config, std::string prefix,
              int64_t multiplications_per_token);

/// What an attention layer does beside its projections, as the multiplications per token that take
/// a CPU as long. A model does not know its batches, so its own costs are for a usual length.
int64_t attention_overhead(const ModelConfig& config, int64_t sequence_length = 128);

}  // namespace troupe::lm
