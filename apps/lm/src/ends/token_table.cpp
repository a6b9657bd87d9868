#include "ends/token_table.hpp"

#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/optim.hpp"

namespace troupe::lm {

TokenTable::TokenTable(const ModelConfig& config, std::vector<int64_t> trained_tokens)
    : trained_tokens_(std::move(trained_tokens)) {
  const nn::Init init = nn::init::normal(config.init_deviation);
  weight_ = add_parameter("weight", {config.vocabulary, config.width}, init);
  optim::exclude_from_muon(weight_);
  if (trained_tokens_.empty()) return;
  trained_rows_ =
      add_parameter(std::string(lora_rows), {std::ssize(trained_tokens_), config.width}, init);
  optim::exclude_from_muon(trained_rows_);
}

Tensor TokenTable::look_up(const Tensor& ids) const {
  Tensor rows = table_rows(ids);
  if (!trained_rows_.defined()) return rows;
  const UsePrecision exact(Precision::fp32);
  const Tensor trained = trained_ids();
  return rows + matmul((ids.unsqueeze(-1) == trained).to(rows.dtype()), change(trained));
}

Tensor TokenTable::logits(const Tensor& hidden) const {
  Tensor plain = linear(hidden, weight_);
  if (!trained_rows_.defined()) return plain;
  const Tensor trained = trained_ids();
  const Tensor corrections = linear(hidden, change(trained));
  return scatter_add(plain, -1, trained.expand(corrections.shape()), corrections);
}

Tensor TokenTable::trained_ids() const {
  Tensors ids;
  for (const int64_t id : trained_tokens_)
    ids.push_back(full({}, id, {DType::i64, weight_.device()}));
  return stack(ids);
}

Tensor TokenTable::change(const Tensor& ids) const { return trained_rows_ - table_rows(ids); }

Tensor TokenTable::table_rows(const Tensor& ids) const {
  const Tensor rows = embedding(ids, weight_);
  return weight_.requires_grad() ? rows : rows.to(promote(rows.dtype(), DType::f32));
}

}  // namespace troupe::lm
