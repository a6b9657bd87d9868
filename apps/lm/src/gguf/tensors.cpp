#include "gguf/tensors.hpp"

#include <cmath>
#include <functional>

#include "text/json.hpp"
#include "troupe/tensor/lazy_rows.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/quantize.hpp"

namespace troupe::lm {
namespace {

/// A change of a whole tensor, which is in f32.
using Rewrite = std::function<Tensor(const Tensor&)>;

LazyTensor rewritten(const LazyTensor& x, const Shape& shape, const Rewrite& rewrite) {
  return {shape, DType::f32, [=] { return rewrite(x.read().to(DType::f32)).reshape(shape); }};
}

LazyTensor in_ggml_type(const std::string& name, const LazyTensor& x, DType dtype) {
  Shape shape = x.shape;
  if (is_quantized(dtype) && shape.back() % quantization_block != 0) dtype = DType::f16;
  if (is_quantized(dtype)) shape.back() /= quantization_block;
  return map_rows(x, shape, dtype, [=](const Tensor& rows) {
    return within(fmt::format("cannot export '{}'", name), [&] {
      if (is_quantized(dtype)) return quantize(rows, dtype);
      Tensor stored = rows.to(dtype);
      if (all(isfinite(stored)).item<bool>()) return stored;
      throw InputError("it has a value that is not finite, or too large for {}", dtype);
    });
  });
}

class TensorTranslator {
 public:
  TensorTranslator(const GgufTarget& target, const ModelConfig& config, const Architecture& model,
                   const Weights& weights, DType dtype)
      : target_(&target), model_(&model), weights_(&weights), dtype_(dtype) {
    const std::string body = model.body + ".";
    add("token_embd.weight", weights.at(body + model.embedding.tokens + ".weight"), dtype);
    if (target.has_learned_positions) {
      add("position_embd.weight", weights.at(body + model.embedding.positions + ".weight"));
    }
    for (size_t i = 0; i < model.blocks.size(); ++i) {
      const BlockNames block{model.block_path(i) + ".", fmt::format("blk.{}.", i)};
      add_attention(block, model.blocks[i].attention, config);
      add_mlp(block, model.blocks[i].mlp);
    }
    add_norm({body, ""}, model.last_norm, "output_norm");
    const std::string head = fmt::format("{}.weight", head_module);
    if (!config.tied) {
      add("output.weight", weights.at(head), dtype);
    } else if (target.needs_own_head) {
      tensors["output.weight"] = tensors.at("token_embd.weight");
    }
  }

  Weights tensors;

 private:
  /// The start of a block's names, in the model and in the file.
  struct BlockNames {
    std::string from, to;
  };

  void add(const std::string& name, const LazyTensor& x, DType dtype = DType::f32) {
    tensors[name] = in_ggml_type(name, x, dtype);
  }

  void add_norm(const BlockNames& place, const std::string& norm, const std::string& name,
                double scale = 1) {
    if (norm.empty()) return;
    const double offset = model_->conventions.norm == Conventions::Norm::offset_rms ? 1 : 0;
    const LazyTensor& gain = weights_->at(place.from + norm + ".weight");
    add(place.to + name + ".weight",
        rewritten(gain, gain.shape, [=](const Tensor& x) { return (x + offset) * scale; }));
    if (target_->has_layer_norms)
      add(place.to + name + ".bias", weights_->at(place.from + norm + ".bias"));
  }

  /// `reorder` moves the outputs, which are the first dimension of the weight and of the bias.
  void add_projection(const BlockNames& place, const LinearSpec& spec, const std::string& name,
                      const Rewrite& reorder = std::identity()) {
    const bool transposed = model_->conventions.transposed;
    add(place.to + name + ".weight",
        rewritten(weights_->at(place.from + spec.name + ".weight"), {spec.out, spec.in},
                  [=](const Tensor& x) { return reorder(transposed ? x.transpose() : x); }),
        dtype_);
    // The architectures with LayerNorm insist on biases.
    if (!spec.biased && !target_->has_layer_norms) return;
    const LazyTensor bias = spec.biased ? weights_->at(place.from + spec.name + ".bias")
                                        : LazyTensor::of(zeros({spec.out}));
    add(place.to + name + ".bias", rewritten(bias, {spec.out}, reorder));
  }

  void add_attention(const BlockNames& place, const AttentionSpec& layer,
                     const ModelConfig& config) {
    add_norm(place, layer.norm_before, "attn_norm");
    add_norm(place, layer.norm_after, "post_attention_norm");
    // llama.cpp tells the largest Gemma by its depth, and divides its scores by another width.
    const bool is_largest_gemma = target_->is_like_gemma && config.layers == 62;
    const int64_t divisor = is_largest_gemma ? config.width / layer.heads : layer.head_width;
    add_norm(place, layer.query_norm, "attn_q_norm",
             layer.scale.value_or(1 / std::sqrt(layer.head_width)) * std::sqrt(divisor));
    add_norm(place, layer.key_norm, "attn_k_norm");
    add_projection(place, layer.output, "attn_output");

    const int64_t width = layer.head_width;
    if (target_->has_joined_inputs) {
      add_projection(place, layer.inputs[0], "attn_qkv",
                     [heads = layer.heads, is_mixed = layer.interleaved](const Tensor& x) {
                       return is_mixed ? x.reshape({heads, 3, -1}).transpose(0, 1) : x;
                     });
      return;
    }
    const auto pair_up = [width, moves = target_->pairs_neighbours](const Tensor& x) {
      return moves ? x.reshape({x.size(0) / width, 2, width / 2, -1}).transpose(1, 2) : x;
    };
    add_projection(place, layer.inputs[0], "attn_q", pair_up);
    add_projection(place, layer.inputs[1], "attn_k", pair_up);
    add_projection(place, layer.inputs[2], "attn_v");
  }

  void add_mlp(const BlockNames& place, const MlpSpec& layer) {
    add_norm(place, layer.norm_before, "ffn_norm");
    add_norm(place, layer.norm_after, "post_ffw_norm");
    if (layer.routing) {
      add_experts(place, layer);
      return;
    }
    if (layer.inputs.size() == 2) add_projection(place, layer.inputs[0], "ffn_gate");
    add_projection(place, layer.inputs.back(), "ffn_up");
    add_projection(place, layer.output, "ffn_down");
  }

  void add_experts(const BlockNames& place, const MlpSpec& layer) {
    const auto weight = [&](const LinearSpec& spec) {
      return weights_->at(place.from + spec.name + ".weight");
    };
    const int64_t experts = layer.output.experts;
    const int64_t inner = layer.output.in;
    const int64_t width = layer.output.out;
    add(place.to + "ffn_gate_inp.weight", weight(layer.routing->router));
    for (const int half : {0, 1}) {
      const auto take = [=](const Tensor& x) {
        return x.reshape({experts, 2, -1}).narrow(1, half, 1);
      };
      add(place.to + (half == 0 ? "ffn_gate_exps.weight" : "ffn_up_exps.weight"),
          rewritten(weight(layer.inputs[0]), {experts, inner, width}, take), dtype_);
    }
    add(place.to + "ffn_down_exps.weight",
        rewritten(weight(layer.output), {experts, width, inner}, std::identity()), dtype_);
  }

  const GgufTarget* target_;
  const Architecture* model_;
  const Weights* weights_;
  DType dtype_;
};

}  // namespace

Weights gguf_tensors(const GgufTarget& target, const ModelConfig& config, const Architecture& model,
                     const Weights& weights, DType dtype) {
  return TensorTranslator(target, config, model, weights, dtype).tensors;
}

}  // namespace troupe::lm
