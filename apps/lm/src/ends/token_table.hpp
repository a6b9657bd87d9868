#pragma once

#include <cstdint>
#include <vector>

#include "troupe/lm/config.hpp"
#include "troupe/tensor/module.hpp"

namespace troupe::lm {

/// A table with a row for each token: the embedding, or the head. Under LoRA the table is frozen,
/// and the rows of `trained_tokens` are replaced by rows that the adapter holds.
class TokenTable final : public nn::Module {
 public:
  TokenTable(const ModelConfig& config, std::vector<int64_t> trained_tokens);

  /// From ids [...] to [..., width].
  Tensor look_up(const Tensor& ids) const;
  /// From [..., width] to [..., vocabulary].
  Tensor logits(const Tensor& hidden) const;

 private:
  /// `trained_tokens_` as a tensor, made by kernels alone so that a graph can capture it.
  Tensor trained_ids() const;
  /// The adapter's rows minus those that they replace.
  Tensor change(const Tensor& ids) const;
  /// The table's own rows. A frozen table may be held in a narrow type, which is widened.
  Tensor table_rows(const Tensor& ids) const;

  std::vector<int64_t> trained_tokens_;
  Tensor weight_;
  Tensor trained_rows_;
};

}  // namespace troupe::lm
