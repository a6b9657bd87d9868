#include "troupe/lm/config.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/ranges.h>

#include "layers/activation.hpp"
#include "troupe/tensor/error.hpp"

namespace troupe::lm {
namespace {

constexpr double max_matrix_elements = 0x1p34;

bool is_named(std::string_view projection, std::string_view target) {
  return fmt::format(".{}", projection).ends_with(fmt::format(".{}", target));
}

void check_llama(const ModelConfig& config) {
  if (config.key_value_heads < 1 || config.heads % config.key_value_heads != 0) {
    throw InputError("{} heads do not divide among {} key-value heads", config.heads,
                     config.key_value_heads);
  }
  if (config.head_width < 2 || config.head_width % 2 != 0) {
    throw InputError("rotary positions need heads of an even width, not {}", config.head_width);
  }
  if (const Rotary& rotary = config.rotary; rotary.high_turns <= rotary.low_turns) {
    throw InputError("high_freq_factor {} must be above low_freq_factor {}", rotary.high_turns,
                     rotary.low_turns);
  }
}

void check_trained_tokens(std::vector<int64_t> ids, int64_t vocabulary) {
  std::ranges::sort(ids);
  if (!ids.empty() && (ids.front() < 0 || ids.back() >= vocabulary)) {
    throw InputError("LoRA cannot train the row of token {} in a vocabulary of {}",
                     ids.front() < 0 ? ids.front() : ids.back(), vocabulary);
  }
  if (const auto twice = std::ranges::adjacent_find(ids); twice != ids.end()) {
    throw InputError("LoRA's trained tokens list {} twice", *twice);
  }
}

}  // namespace

std::string_view to_string(Family family) {
  if (family == Family::gpt2) return "gpt2";
  return family == Family::llama ? "llama" : "qwen2";
}

std::string_view to_string(Quantization quantization) {
  if (quantization == Quantization::none) return "none";
  return quantization == Quantization::int8 ? "int8" : "int4";
}

double Lora::scale() const {
  return alpha / (rank_stabilized ? std::sqrt(rank) : static_cast<double>(rank));
}

bool Lora::adapts(std::string_view projection) const {
  const auto names_it = [&](const std::string& target) { return is_named(projection, target); };
  return rank > 0 && (targets.empty() || std::ranges::any_of(targets, names_it));
}

void ModelConfig::check() const {
  if (heads < 1 || (family == Family::gpt2 && width % heads != 0)) {
    throw InputError("the width {} does not divide into {} heads", width, heads);
  }
  if (family != Family::gpt2) check_llama(*this);
  const int64_t rows = std::max({vocabulary, inner_width, 3 * width,
                                 family == Family::gpt2 ? positions : heads * head_width});
  if (static_cast<double>(rows) * static_cast<double>(width) > max_matrix_elements) {
    throw InputError("a weight of {} by {} is over the limit of 2^34 elements", rows, width);
  }
  find_activation(activation);
  check_trained_tokens(lora.embedding_tokens, vocabulary);
  check_trained_tokens(lora.head_tokens, vocabulary);
  if (tied && !lora.head_tokens.empty() && lora.head_tokens != lora.embedding_tokens) {
    throw InputError("the head is tied to the embedding, so LoRA must train the same rows in both");
  }
  for (const std::string& target : lora.targets) {
    const auto is_it = [&](const std::string& name) { return is_named(name, target); };
    if (std::ranges::none_of(projections(), is_it)) {
      throw InputError("LoRA cannot adapt '{}'; the projections are {}", target,
                       fmt::join(projections(), ", "));
    }
  }
}

std::string ModelConfig::embedding_module() const {
  return family == Family::gpt2 ? "transformer.wte" : "model.embed_tokens";
}

std::vector<std::string> ModelConfig::projections() const {
  if (family == Family::gpt2) return {"attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"};
  return {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj",
          "mlp.gate_proj",    "mlp.up_proj",      "mlp.down_proj"};
}

}  // namespace troupe::lm
