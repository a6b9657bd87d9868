#include "troupe/tensor/row_gradient.hpp"

#include <map>

#include "core/history.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/optim.hpp"

namespace troupe {

void RowGradient::add_to(const Tensor& sum) const {
  const Tensor places = rows.to(sum.device()).unsqueeze(1).expand(values.shape());
  backend(sum.device()).scatter_add(sum, 0, places, values.to(sum.device()));
}

Tensor RowGradient::whole(const Tensor& table) const {
  Tensor sum = autograd::empty_sum(table).copy_(0);
  add_to(sum);
  return sum;
}

void keep_row_gradient(const Tensor& leaf) {
  leaf.history().keeps_rows =
      leaf.rank() == 2 && leaf.dtype() == DType::f32 && leaf.device().is_cpu();
}

bool autograd::History::keep(const Tensor& leaf, const RowGradient& term) {
  if (!keeps_rows || grad.defined() || !term.rows.defined()) return false;
  int64_t rows = term.rows.numel();
  for (const RowGradient& earlier : row_terms) rows += earlier.rows.numel();
  if (rows > leaf.size(0) / 4) return false;
  row_terms.push_back({term.rows.clone(), term.values});
  return true;
}

void autograd::History::gather_rows(const Tensor& leaf) {
  if (row_terms.empty()) return;
  grad = empty_sum(leaf).copy_(0);
  for (const RowGradient& term : std::exchange(row_terms, {})) term.add_to(grad);
}

// Each row starts from zero and takes its terms in order, as it would in a matrix.
std::optional<RowGradient> row_gradient(const Tensor& leaf) {
  std::vector<RowGradient>& terms = leaf.history().row_terms;
  if (terms.empty()) return std::nullopt;
  std::map<int64_t, int64_t> places;
  std::vector<int64_t> rows;
  std::vector<RowGradient> moved;
  for (const RowGradient& term : terms) {
    std::vector<int64_t> ids = term.rows.to_vector<int64_t>();
    for (int64_t& id : ids) {
      const auto [place, is_new] = places.try_emplace(id, std::ssize(rows));
      if (is_new) rows.push_back(id);
      id = place->second;
    }
    moved.push_back({tensor(ids), term.values});
  }
  RowGradient sum{tensor(rows), zeros({std::ssize(rows), leaf.size(1)})};
  for (const RowGradient& term : moved) term.add_to(sum.values);
  terms = {sum};
  return sum;
}

Tensor squared_gradient_norm(const Tensor& leaf) {
  const std::optional<RowGradient> kept = row_gradient(leaf);
  if (!kept) {
    const Tensor& whole = autograd::peek_grad(leaf);
    return whole.defined() ? optim::sum_of_squares(whole) : Tensor();
  }
  const Tensor squares = empty(kept->rows.shape(), DType::f64);
  backend({}).fused(DType::f32)->sum_of_squares(kept->values, squares);
  return sum(scatter_add(zeros({leaf.size(0)}, DType::f64), 0, kept->rows, squares));
}

}  // namespace troupe
