#include "weights/expert_weights.hpp"

#include <algorithm>

#include "settings/family.hpp"
#include "settings/weight_sites.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/lazy_rows.hpp"

namespace troupe::lm {
namespace {

/// Calls `visit(name, first row, shape)` for each stored matrix of `site`, from the top.
void each_stored_part(const WeightSite& site, const auto& visit) {
  const Shape shape{site.spec.out / std::ssize(site.spec.parts), site.spec.in};
  for (int64_t expert = 0, first = 0; expert < site.spec.experts; ++expert) {
    for (const std::string& part : site.spec.parts) {
      visit(site.path_of(expert, part) + ".weight", first, shape);
      first += shape[0];
    }
  }
}

/// Keeps the matrices of one block open. A pipe gives a matrix only whole, and each has hundreds of
/// parts.
class OpenBlock {
 public:
  const RowReader& reader(const WeightSite& site, const LazyTensor& matrix) {
    if (site.parent() != std::exchange(parent_, site.parent())) readers_.clear();
    RowReader& reader = readers_[site.path];
    if (!reader) reader = open_rows(matrix, site.path);
    return reader;
  }

 private:
  std::string parent_;
  std::map<std::string, RowReader> readers_;
};

}  // namespace

LazyTensor stacked_rows(std::vector<LazyTensor> matrices) {
  const int64_t height = matrices.front().shape[0];
  const Shape shape{height * std::ssize(matrices), matrices.front().shape[1]};
  DType dtype = matrices.front().dtype;
  for (const LazyTensor& matrix : matrices) dtype = promote(dtype, matrix.dtype);
  const auto shared = std::make_shared<const std::vector<LazyTensor>>(std::move(matrices));
  return lazy_rows(shape, dtype, [=]() -> RowReader {
    return [=, open = int64_t{-1}, read = RowReader()](int64_t first, int64_t count) mutable {
      const Tensor rows = empty({count, shape[1]}, dtype);
      for (int64_t done = 0, length = 0; done < count; done += length) {
        const auto [matrix, row] = std::div(first + done, height);
        if (matrix != open) read = open_rows((*shared)[matrix]);
        open = matrix;
        length = std::min(height - row, count - done);
        rows.narrow(0, done, length).copy_(read(row, length));
      }
      return rows;
    };
  });
}

void join_experts(Weights& weights, const ModelConfig& config) {
  for (const WeightSite& site : weight_sites(architecture_of(config))) {
    if (site.kind != WeightSite::Kind::experts) continue;
    const LinearSpec& spec = site.spec;
    std::vector<LazyTensor> matrices;
    if (weights.contains(site.path)) {
      const LazyTensor all = find_weight(weights, site.path, {spec.experts, spec.out, spec.in});
      weights.erase(site.path);
      for (int64_t expert = 0; expert < spec.experts; ++expert) {
        matrices.push_back(
            {{spec.out, spec.in}, all.dtype, [=] { return open_rows(all)(expert, 1)[0]; }});
      }
    } else if (weights.contains(site.path_of(0, spec.parts.front()) + ".weight")) {
      each_stored_part(site, [&](const std::string& name, int64_t, const Shape& shape) {
        matrices.push_back(find_weight(weights, name, shape));
        weights.erase(name);
      });
    }
    if (!matrices.empty()) weights[site.path + ".weight"] = stacked_rows(std::move(matrices));
  }
}

void split_experts(Weights& weights, const ModelConfig& config) {
  const auto block = std::make_shared<OpenBlock>();
  for (const WeightSite& site : weight_sites(architecture_of(config))) {
    if (site.kind != WeightSite::Kind::experts) continue;
    const auto joined = weights.extract(site.path + ".weight");
    if (joined.empty()) continue;
    const auto source = std::make_shared<std::pair<WeightSite, LazyTensor>>(site, joined.mapped());
    each_stored_part(site, [&](const std::string& name, int64_t first, const Shape& shape) {
      weights[name] = {shape, source->second.dtype, [=] {
                         return block->reader(source->first, source->second)(first, shape[0]);
                       }};
    });
  }
}

}  // namespace troupe::lm
