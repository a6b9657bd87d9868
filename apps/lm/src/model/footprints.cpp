// The activations of a language model's layers, counted in floats per token. A test compares these
// counts with what the layers allocate.

#include "troupe/lm/footprints.hpp"

#include <algorithm>
#include <span>

#include "layers/activation.hpp"
#include "settings/family.hpp"
#include "troupe/tensor/elementwise.hpp"

namespace troupe::lm {
namespace {

struct FloatsPerToken {
  int64_t kept = 0;
  int64_t scratch = 0;
};

/// What projections of one input keep. A frozen projection without an adapter keeps nothing.
int64_t kept_by(const Lora& lora, std::span<const LinearSpec> projections) {
  const int64_t input = projections.front().in;
  if (lora.rank == 0) return input;
  int64_t adapters = 0;
  int64_t ranks = 0;
  for (const LinearSpec& projection : projections) {
    adapters += projection.adapter.rank > 0 ? 1 : 0;
    ranks += projection.adapter.rank;
  }
  // With dropout, each adapter has an input of its own.
  const bool drops = lora.dropout > 0 && projections.front().parts.empty();
  return ranks + input * (drops ? adapters : std::min<int64_t>(adapters, 1));
}

/// What the norms and the projections keep.
int64_t kept_around(const ModelConfig& config, const SublayerSpec& layer) {
  return config.width * (layer.norm_after.empty() ? 1 : 2) + kept_by(config.lora, layer.inputs) +
         kept_by(config.lora, {&layer.output, 1});
}

FloatsPerToken delta_net_floats(const ModelConfig& config, const SublayerSpec& layer) {
  const int64_t filtered = layer.inputs[0].out;
  const int64_t values = layer.output.in;
  // The convolution's result, and that activated; the normalized queries and keys; and the rule's
  // errors and result, that normalized, and its gate. Trained taps need their input too.
  const int64_t kept = 3 * filtered + 3 * values + (config.lora.rank == 0 ? filtered : 0);
  return {kept_around(config, layer) + kept, 2 * config.width + 2 * filtered};
}

FloatsPerToken attention_floats(const ModelConfig& config, const BlockSpec& block) {
  const AttentionSpec& layer = block.attention;
  if (layer.delta_net) return delta_net_floats(config, layer);
  const int64_t queries = layer.heads * layer.head_width;
  const int64_t keys = layer.key_value_heads * layer.head_width;
  const int64_t heads = queries + 2 * keys;
  // The queries and keys are kept twice if a norm reads them, or if they are rotated while the
  // values hold on to the one projection's result.
  const bool has_both = !layer.query_norm.empty() || (layer.rotary && layer.inputs.size() == 1);
  const int64_t angles = layer.rotary ? layer.rotary->width : 0;
  return {kept_around(config, layer) + heads + (has_both ? queries + keys : 0) + angles +
              (layer.gated ? 3 * queries : 0) + (block.parallel ? config.width : 0),
          2 * config.width + queries + heads};
}

FloatsPerToken mlp_floats(const ModelConfig& config, const BlockSpec& block) {
  const MlpSpec& layer = block.mlp;
  const int64_t inner = layer.output.in;
  const int64_t projected = layer.gated ? 2 * inner : inner;
  // Only SwiGLU is one step, which does not keep the activation's result.
  const bool keeps_gate = layer.gated && find_activation(config.activation) != Activation{silu};
  const int64_t kept = kept_around(config, layer) + projected + (keeps_gate ? inner : 0);
  if (!layer.routing)
    return {kept + (block.parallel ? config.width : 0), 2 * config.width + projected};
  // Each chosen expert keeps what a dense layer would after its norm, and what its share weighs.
  const auto& [router, chosen, normalized] = *layer.routing;
  return {config.width + kept_by(config.lora, {&router, 1}) + router.out +
              chosen * (kept - config.width + inner),
          2 * config.width + chosen * (2 * config.width + projected)};
}

/// Capped, so that sums over all the layers and microbatches cannot overflow.
int64_t bytes_of(int64_t rows, int64_t floats) {
  const double bytes = static_cast<double>(rows) * static_cast<double>(floats) * sizeof(float);
  return static_cast<int64_t>(std::min(bytes, 0x1p44));
}

/// The most that attention takes on a GPU besides. That is while cuDNN's backward pass is first
/// compared with Troupe's own, on copies of the operands.
int64_t gpu_attention_bytes(const AttentionSpec& layer, const Workload& work) {
  if (layer.delta_net) return 0;
  constexpr int64_t block_of_queries = 256;
  const int64_t scores = bytes_of(work.pairs, layer.heads);
  const int64_t block =
      std::min({scores, bytes_of(work.tokens, layer.heads * block_of_queries), int64_t{1} << 28});
  const int64_t workspace = std::min(scores / 2, int64_t{4} << 30);
  return 3 * block + workspace + bytes_of(work.tokens, 16 * layer.heads * layer.head_width);
}

Footprint head_footprint(const ModelConfig& config, const Workload& work, Device device) {
  const int64_t most_rows = logit_chunk_rows(config.vocabulary, device);
  const int64_t chunks = std::max<int64_t>((work.labels + most_rows - 1) / most_rows, 1);
  const int64_t logits = bytes_of(work.labels / chunks, config.vocabulary);
  return {.input = bytes_of(work.tokens, config.width),
          .kept = bytes_of(work.labels, 2 * config.width) + logits,
          .scratch = logits};
}

}  // namespace

Footprints training_footprints(const ModelConfig& config, const Workload& microbatch,
                               Device device) {
  const auto of_block = [&](FloatsPerToken floats) {
    return Footprint{.input = bytes_of(microbatch.tokens, config.width),
                     .kept = bytes_of(microbatch.tokens, floats.kept),
                     .scratch = bytes_of(microbatch.tokens, floats.scratch)};
  };
  Footprints layers(2 * config.layers + 2);
  layers.front() = {.scratch = bytes_of(microbatch.tokens, config.width),
                    .only_looks_up = device.is_cpu()};
  for (size_t next = 1; const BlockSpec& block : architecture_of(config).blocks) {
    layers[next] = of_block(attention_floats(config, block));
    layers[next++].scratch +=
        device.is_cuda() ? gpu_attention_bytes(block.attention, microbatch) : 0;
    layers[next++] = of_block(mlp_floats(config, block));
  }
  layers.back() = head_footprint(config, microbatch, device);
  return layers;
}

}  // namespace troupe::lm
