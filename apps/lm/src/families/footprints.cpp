// The activations of a language model's layers, counted in floats per token. A test compares these
// counts with what the layers allocate.

#include "troupe/lm/footprints.hpp"

#include <algorithm>

namespace troupe::lm {
namespace {

struct FloatsPerToken {
  int64_t kept = 0;
  int64_t scratch = 0;
};

/// What projections of one input keep. A frozen projection without an adapter keeps nothing.
int64_t kept_by(const ModelConfig& config, std::initializer_list<std::string_view> projections,
                int64_t input) {
  const Lora& lora = config.lora;
  if (lora.rank == 0) return input;
  const int64_t adapters =
      std::ranges::count_if(projections, [&](std::string_view name) { return lora.adapts(name); });
  if (adapters == 0) return 0;
  // With dropout, each adapter has an input of its own.
  return adapters * lora.rank + input * (lora.dropout > 0 ? adapters : 1);
}

FloatsPerToken attention_floats(const ModelConfig& config) {
  const int64_t width = config.width;
  if (config.family == Family::gpt2) {
    return {4 * width + kept_by(config, {"attn.c_attn"}, width) +
                kept_by(config, {"attn.c_proj"}, width),
            6 * width};
  }
  const int64_t queries = config.heads * config.head_width;
  const int64_t heads = queries + 2 * config.key_value_heads * config.head_width;
  const int64_t angles = config.head_width;
  return {width + heads + angles +
              kept_by(config, {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"}, width) +
              kept_by(config, {"self_attn.o_proj"}, queries),
          2 * width + queries + heads};
}

FloatsPerToken mlp_floats(const ModelConfig& config) {
  const int64_t width = config.width;
  const int64_t inner = config.inner_width;
  if (config.family == Family::gpt2) {
    return {width + inner + kept_by(config, {"mlp.c_fc"}, width) +
                kept_by(config, {"mlp.c_proj"}, inner),
            2 * width + inner};
  }
  return {width + 2 * inner + kept_by(config, {"mlp.gate_proj", "mlp.up_proj"}, width) +
              kept_by(config, {"mlp.down_proj"}, inner),
          2 * width + 2 * inner};
}

/// Capped, so that sums over all the layers and microbatches cannot overflow.
int64_t bytes_of(int64_t rows, int64_t floats) {
  const double bytes = static_cast<double>(rows) * static_cast<double>(floats) * sizeof(float);
  return static_cast<int64_t>(std::min(bytes, 0x1p44));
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
  for (int64_t block = 0; block < config.layers; ++block) {
    layers[1 + 2 * block] = of_block(attention_floats(config));
    layers[2 + 2 * block] = of_block(mlp_floats(config));
  }
  layers.back() = head_footprint(config, microbatch, device);
  return layers;
}

}  // namespace troupe::lm
