// The rows of the embedding and the head for individual tokens: finding untrained rows, and
// training them under LoRA.

#include <algorithm>

#include "troupe/lm/model_folder.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::lm {
namespace {

std::vector<std::string> table_modules(const ModelConfig& config) {
  if (config.tied) return {config.embedding_module()};
  return {config.embedding_module(), std::string(head_module)};
}

/// A flag for each of `tokens` whose row looks untrained. Rows that training never reached have
/// decayed to almost zero, or have all been pushed in the same direction.
std::vector<int64_t> flag_untrained(const Tensor& table, const Ids& tokens) {
  constexpr int64_t rows_at_once = 4096;
  constexpr double parallel_cosine = 0.999;
  constexpr double near_zero = 0.01;
  const auto lengths = [](const Tensor& rows) { return sqrt(sum(square(rows), -1, true)); };
  const Tensor own = index_select(table, 0, tensor(tokens)).to(DType::f32);
  const Tensor directions = own / lengths(own);
  Tensor parallel_rows = zeros({std::ssize(tokens)}, DType::i64);  // Each row counts itself.
  double total_length = 0;
  for (int64_t first = 0; first < table.size(0); first += rows_at_once) {
    const Tensor rows = table.slice(0, first, first + rows_at_once).to(DType::f32);
    parallel_rows =
        parallel_rows + sum(linear(rows / lengths(rows), directions) > parallel_cosine, 0);
    total_length += sum(lengths(rows)).item();
  }
  const double mean_length = total_length / static_cast<double>(table.size(0));
  return where(parallel_rows > 1, true, lengths(own).flatten() < near_zero * mean_length)
      .to_vector<int64_t>();
}

}  // namespace

Ids ModelFolder::untrained_tokens(const Ids& tokens) const {
  if (tokens.empty()) return {};
  Ids untrained;
  for (const std::string& table : table_modules(config)) {
    const std::vector<int64_t> flags = flag_untrained(weights.at(table + ".weight").read(), tokens);
    for (size_t i = 0; i < tokens.size(); ++i) {
      if (flags[i] != 0 && std::ranges::count(untrained, tokens[i]) == 0)
        untrained.push_back(tokens[i]);
    }
  }
  return untrained;
}

void ModelFolder::train_rows(const Ids& tokens) {
  if (tokens.empty()) return;
  for (const std::string& table : table_modules(config)) {
    if (config.adapts_table(table) || (config.tied && config.adapts_table(head_module))) continue;
    (table == head_module ? config.lora.head_tokens : config.lora.embedding_tokens) = tokens;
    config.check();
    const Tensor rows = index_select(weights.at(table + ".weight").read(), 0, tensor(tokens));
    weights[fmt::format("{}.{}", table, lora_rows)] = LazyTensor::of(rows.to(DType::f32));
  }
}

}  // namespace troupe::lm
