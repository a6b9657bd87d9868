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

/// LoRA's rank and scale for one weight. Troupe sets it, and a family leaves it alone.
struct AdapterSize {
  int64_t rank = 0;  ///< 0 for no adapter.
  double scale = 0;
};

/// A projection, which LoRA may adapt.
struct LinearSpec {
  std::string name;
  int64_t in = 0, out = 0;
  bool biased = false;
  double deviation_factor = 1;  ///< Scales the config's `init_deviation`.
  bool quantizable = true;      ///< False for a small weight whose errors would count for much.
  /// The weights of this many experts lie one below the other, as [experts * out, in].
  int64_t experts = 1;
  /// What files call the equal parts of one expert's weight, from the top. For the name
  /// "mlp.experts.x" and the part "y", expert 7's is "mlp.experts.7.y".
  std::vector<std::string> parts;
  AdapterSize adapter;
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

  bool operator==(const Rotary&) const = default;
};

/// x + norm_after(output(mix(inputs(norm_before(x))))), where `mix` is attention or an activation.
struct SublayerSpec {
  std::string norm_before, norm_after;
  std::vector<LinearSpec> inputs;
  LinearSpec output;
};

/// Gated DeltaNet, a kind of linear attention. Its four input projections give the queries, keys
/// and values together; the gate on the result; and for each head a strength and a time step.
struct DeltaNet {
  int64_t key_heads = 0, value_heads = 0, key_width = 0, value_width = 0;
  int64_t taps = 0;  ///< Of the convolution along time, which follows the first projection.
  std::string convolution;
  /// A head's state decays by exp(-exp(log_rate) softplus(time step + step_bias)).
  std::string log_rate, step_bias;
  std::string norm;  ///< Over each head's result: a plain RMSNorm, whatever the conventions.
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
  /// Whether the queries' projection gives a gate after each head's query. The gate's sigmoid
  /// multiplies that head's result.
  bool gated = false;
  /// In place of all the above.
  std::optional<DeltaNet> delta_net;
};

/// How a mixture of experts shares out its tokens. Each goes to the experts with the highest
/// probabilities, and those weigh the experts' results.
struct Routing {
  LinearSpec router;  ///< It scores each expert.
  int64_t chosen = 0;
  bool normalized = false;  ///< Whether the chosen probabilities are scaled to add up to 1.
};

/// A gated MLP has two inputs, or one that gives the gate and then the value.
struct MlpSpec : SublayerSpec {
  bool gated = false;
  std::optional<Routing> routing;  ///< For a mixture of experts; see `use_experts`.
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
  AdapterSize adapter;
};

struct Architecture {
  Conventions conventions;
  std::string body = "model";  ///< The module that has all but the head.
  EmbeddingSpec embedding;
  std::string block_list = "layers";
  std::vector<BlockSpec> blocks;
  std::string last_norm = "norm";
  AdapterSize head_adapter;
  double router_loss = 0;  ///< The weight of the routers' load-balancing loss, in training.

  /// Such as "model.layers.3".
  std::string block_path(size_t block) const {
    return body + "." + block_list + "." + std::to_string(block);
  }
};

}  // namespace troupe::lm
