// Each group's rows make a product of their own.

#include <numeric>

#include "cpu/backend.hpp"
#include "cpu/gemm/gemm.hpp"
#include "cpu/parallel.hpp"

namespace troupe::cpu {
namespace {

/// Calls `multiply(group, first row, rows)`. Threads take whole groups if many have rows, and
/// otherwise they share out each product. `terms` counts the multiplications for one row.
void each_group(const Tensor& ends, int64_t rows, int64_t terms, const auto& multiply) {
  std::vector<int64_t> bounds{0};
  bounds.insert(bounds.end(), ends.data<int64_t>(), ends.data<int64_t>() + ends.numel());
  if (!std::ranges::is_sorted(bounds) || bounds.back() != rows) {
    throw ShapeError("the groups' ends do not rise from 0 to {}", rows);
  }
  const bool are_many = std::min(ends.numel(), rows) >= 4 * thread_budget();
  const int64_t cost = std::max<int64_t>(rows / ends.numel(), 8) * terms / 8;
  parallel_for(ends.numel(), are_many ? cost : 0, [&](int64_t begin, int64_t end) {
    for (int64_t g = begin; g < end; ++g) multiply(g, bounds[g], bounds[g + 1] - bounds[g]);
  });
}

}  // namespace

void sort_into_groups(const Tensor& choices, const Groups& groups) {
  const std::span keys(choices.data<int64_t>(), choices.numel());
  const std::span ends(groups.ends.data<int64_t>(), groups.ends.numel());
  for (const int64_t key : keys) {
    if (key < 0 || key >= std::ssize(ends)) {
      throw ShapeError("the index {} is outside [0, {})", key, ends.size());
    }
    ++ends[key];
  }
  std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), int64_t{0});
  for (int64_t i = 0; const int64_t key : keys) {
    const int64_t row = ends[key]++;
    groups.choosers.data<int64_t>()[row] = i / choices.size(1);
    groups.choices.data<int64_t>()[row] = i++;
  }
}

void grouped_product(const GroupedProductArgs& args) {
  const auto out = Matrix<float>::of(args.out);
  const Result all{out, args.start.defined() ? Matrix<float>::of(args.start) : Matrix<float>{}};
  each_group(args.ends, out.rows, args.rows.size(1) * out.columns,
             [&](int64_t group, int64_t first, int64_t count) {
               if (count == 0) return;
               Factor rows = Matrix<float>::of(args.rows).slice(first, count);
               Factor weight = Factor::of(args.weights, group);
               rows.rounded = args.rounded;
               weight.rounded = args.rounded && weight.dtype != DType::bf16;
               gemm(all.part(first, 0, count, out.columns), rows,
                    args.transposed ? weight.transposed() : weight);
             });
}

void grouped_outer_product(const Tensor& sums, const Tensor& a, const Tensor& b, const Tensor& ends,
                           bool accumulate) {
  each_group(ends, a.size(0), a.size(1) * b.size(1),
             [&](int64_t group, int64_t first, int64_t count) {
               const auto sum = Matrix<float>::of(sums, group);
               if (count > 0) {
                 gemm({sum, accumulate ? sum : Matrix<float>{}},
                      Matrix<float>::of(a).slice(first, count).transposed(),
                      Matrix<float>::of(b).slice(first, count));
               } else if (!accumulate) {
                 for (int64_t i = 0; i < sum.rows; ++i) std::fill_n(sum.row(i), sum.columns, 0.F);
               }
             });
}

}  // namespace troupe::cpu
