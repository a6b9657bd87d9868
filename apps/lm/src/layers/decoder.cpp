#include "layers/decoder.hpp"

#include "troupe/lm/packed_batch.hpp"
#include "troupe/tensor/nn.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/shared_input.hpp"

namespace troupe::lm {
namespace {

class OffsetRmsNorm final : public nn::Layer {
 public:
  OffsetRmsNorm(int64_t width, double eps, NormUse use)
      : weight_(add_parameter("weight", {width}, nn::init::constant(0))), eps_(eps), use_(use) {}

  Tensor forward(const Tensor& x) override { return rms_norm(x, 1 + weight_, eps_, use_); }

 private:
  Tensor weight_;
  double eps_;
  NormUse use_;
};

}  // namespace

Tensor Layout::positions(const Tensor& x) const {
  if (packed_positions.defined()) return packed_positions;
  return arange(0, x.size(1), 1, x.device());
}

Tensors project_each(const std::vector<Projection*>& projections, const Tensor& x) {
  Tensors results;
  results.reserve(projections.size());
  const Tensor shared = shared_input(x);
  for (Projection* projection : projections) results.push_back((*projection)(shared));
  return results;
}

Batch DecoderLayer::forward(const Batch& input) {
  if (input.is_atomic()) return apply(input.tensor(), {});
  if (!PackedBatch::matches(input)) {
    throw TypeError("a language model takes ids or a PackedBatch; to generate, use a Generator");
  }
  PackedBatch packed = PackedBatch::from_batch(input);
  packed.x = apply(packed.x, {.packed_positions = packed.positions, .lengths = packed.lengths});
  return packed.to_batch();
}

Batch DecoderLayer::forward_cached(const Batch& input, std::any& cache) {
  return {apply(input[0].tensor(), cached_layout(input, cache)), input[1]};
}

Layout DecoderLayer::cached_layout(const Batch& input, std::any& cache) {
  auto& kept =
      cache.has_value() ? std::any_cast<GenerationCache&>(cache) : cache.emplace<GenerationCache>();
  kept.enter(input[1].text(), input[0].tensor().device());
  return {.packed_positions = kept.positions(), .cache = &kept};
}

nn::Layer& DecoderLayer::add_norm(const std::string& name, int64_t width, NormUse use) {
  using enum Conventions::Norm;
  if (name.empty()) return no_norm_;
  if (conventions_.norm == rms) return add_module<nn::RmsNorm>(name, width, config.norm_eps, use);
  if (conventions_.norm == layer)
    return add_module<nn::LayerNorm>(name, width, config.norm_eps, use);
  return add_module<OffsetRmsNorm>(name, width, config.norm_eps, use);
}

Projection& DecoderLayer::add_projection(const LinearSpec& spec) {
  return add_module<Projection>(spec.name, config, spec, conventions_.transposed);
}

std::vector<Projection*> DecoderLayer::add_projections(const std::vector<LinearSpec>& specs) {
  std::vector<Projection*> projections;
  projections.reserve(specs.size());
  for (const LinearSpec& spec : specs) projections.push_back(&add_projection(spec));
  return projections;
}

}  // namespace troupe::lm
