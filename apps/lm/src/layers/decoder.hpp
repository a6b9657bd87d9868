#pragma once

// What the layers of a language model share.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "layers/generation_cache.hpp"
#include "layers/projection.hpp"
#include "troupe/lm/architecture.hpp"
#include "troupe/lm/config.hpp"
#include "troupe/pipeline/model.hpp"
#include "troupe/tensor/normalization.hpp"

namespace troupe::lm {

/// Where the tokens at hand lie in their texts. By default each row of a batch is one whole text.
struct Layout {
  Tensor packed_positions;           ///< For a packed batch, and while generating.
  std::vector<int64_t> lengths;      ///< For a packed batch.
  GenerationCache* cache = nullptr;  ///< While generating. It has the sequences.

  /// i64 [time], for `x` [batch, time, ...].
  Tensor positions(const Tensor& x) const;
};

Tensors project_each(const std::vector<Projection*>& projections, const Tensor& x);

/// One layer of a language model.
class DecoderLayer : public BatchLayer {
 public:
  DecoderLayer(ModelConfig config, Conventions conventions)
      : config(std::move(config)), conventions_(conventions) {}

  Batch forward(const Batch& input) override;
  Batch forward_cached(const Batch& input, std::any& cache) override;

 protected:
  /// For the input of `forward_cached`.
  static Layout cached_layout(const Batch& input, std::any& cache);

  virtual Tensor apply(const Tensor& x, const Layout& layout) = 0;

  /// Without a name, the result passes its input on.
  nn::Layer& add_norm(const std::string& name, int64_t width, NormUse use = NormUse::any);
  Projection& add_projection(const LinearSpec& spec);
  std::vector<Projection*> add_projections(const std::vector<LinearSpec>& specs);

  ModelConfig config;

 private:
  struct Identity final : nn::Layer {
    Tensor forward(const Tensor& x) override { return x; }
  };

  Conventions conventions_;
  Identity no_norm_;
};

}  // namespace troupe::lm
