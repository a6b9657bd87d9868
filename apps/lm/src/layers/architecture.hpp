#pragma once

// A language model as data: what a family says about its layers. The layers, their costs and their
// memory all follow from it.
//
//     ids ─▶ embedding ─▶ attention ─▶ MLP ─▶ … ─▶ attention ─▶ MLP ─▶ norm, head ─▶ logits
//                         └─── block 0 ───┘
//
// Names are those of `transformers`, relative to their block or to the model's body. A norm without
// a name is left out.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace troupe::lm {

/// What all the layers of a model have in common.
struct Conventions {
  enum class Norm : uint8_t {
    rms,
    offset_rms,  ///< Its gain is 1 + weight.
    layer,
  };

  Norm norm = Norm::rms;
  bool transposed = false;  ///< Whether a projection's weight is [in, out], and not [out, in].
};

/// A projection, which LoRA may adapt.
struct LinearSpec {
  std::string name;
  int64_t in = 0, out = 0;
  bool biased = false;
  double deviation_factor = 1;  ///< Scales the config's `init_deviation`.
};

/// Rotary position embeddings (RoPE). Scaling slows frequencies down, for a longer context than the
/// `original_positions` that the model first learned.
struct Rotary {
  enum class Scaling : uint8_t {
    none,
    linear,    ///< Divides all by `factor`.
    llama3,    ///< Divides by `factor` those that make few turns in the original positions.
    yarn,      ///< Likewise, with another blend between the bounds.
    longrope,  ///< Divides each by a factor of its own.
  };

  int64_t width = 0;  ///< The first features of a head, which turn.
  double base = 10000;
  Scaling scaling = Scaling::none;
  double factor = 1;
  double amplitude = 1;  ///< Multiplies the cosines and the sines.
  int64_t original_positions = 0;
  double low_turns = 1;       ///< A frequency with at most this many turns is scaled in full.
  double high_turns = 32;     ///< A frequency with at least this many turns is not scaled.
  bool whole_bounds = false;  ///< Whether yarn rounds its bounds outwards, to whole features.
  /// For longrope, in a text that fits the original positions and in a longer one.
  std::vector<double> short_factors, long_factors;
};

/// x + norm_after(output(mix(inputs(norm_before(x))))), where `mix` is attention or an activation.
struct SublayerSpec {
  std::string norm_before, norm_after;
  std::vector<LinearSpec> inputs;
  LinearSpec output;
};

/// Its inputs are three projections, or one that gives the queries, keys and values together.
struct AttentionSpec : SublayerSpec {
  int64_t heads = 0, key_value_heads = 0, head_width = 0;
  /// Whether the one projection gives each head's query, key and value side by side.
  bool interleaved = false;
  std::string query_norm, key_norm;  ///< Over each head.
  std::optional<Rotary> rotary;
  int64_t window = 0;  ///< As in `AttentionOptions`.
  std::optional<double> scale;
};

/// A gated MLP has two inputs, or one that gives the gate and then the value.
struct MlpSpec : SublayerSpec {
  bool gated = false;
};

struct BlockSpec {
  AttentionSpec attention;
  MlpSpec mlp;
  /// Whether the MLP reads the block's input, and not the attention's result.
  bool parallel = false;
  double dropout = 0;  ///< On what each of the two adds to x.
};

struct EmbeddingSpec {
  std::string tokens = "embed_tokens";
  std::string positions;  ///< A learned table, if there is one.
  double scale = 1;
  double dropout = 0;
};

struct Architecture {
  Conventions conventions;
  std::string body = "model";  ///< The module that has all but the head.
  EmbeddingSpec embedding;
  std::string block_list = "layers";
  std::vector<BlockSpec> blocks;
  std::string last_norm = "norm";
};

}  // namespace troupe::lm
