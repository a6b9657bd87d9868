#pragma once

// The matrices of a model: those that LoRA may adapt, and that a stage may hold in fewer bits.

#include <string>
#include <string_view>
#include <vector>

#include "troupe/lm/architecture.hpp"
#include "troupe/lm/config.hpp"

namespace troupe::lm {

struct WeightSite {
  enum class Kind : uint8_t { projection, experts, router, embedding, head };

  Kind kind = Kind::projection;
  std::string path;  ///< The module's full name, such as "model.layers.3.self_attn.q_proj".
  /// For a token table it has only the name and the adapter.
  LinearSpec spec;
  std::optional<int64_t> block;

  bool is_table() const { return kind == Kind::embedding || kind == Kind::head; }
  /// Whether LoRA adapts it where no targets are given.
  bool is_usual_target() const { return kind == Kind::projection || kind == Kind::experts; }
  /// The module that holds this one.
  std::string parent() const { return path.substr(0, path.rfind('.')); }
  /// The module in which files keep one of `spec.parts` of an expert.
  std::string path_of(int64_t expert, std::string_view part) const;
  /// Whether `target` is the end of its path. One of `spec.parts` may stand for the last word.
  bool is_named(std::string_view target) const;
};

/// In the order of the layers.
std::vector<WeightSite> weight_sites(Architecture model);

/// Sets each `AdapterSize` in `model`.
void place_adapters(const Lora& lora, Architecture& model);

/// Whether `end` is `path`, or what follows one of its dots.
bool ends_path(std::string_view path, std::string_view end);

}  // namespace troupe::lm
