// Products of bf16 matrices on a processor that has instructions for them, through oneDNN. It
// chooses its own order of additions, so these bits depend on the processor and the threads.

#include "cpu/backend.hpp"
#include "cpu/dnnl.hpp"
#include "cpu/matrix.hpp"

namespace troupe::cpu {
namespace {

/// Matrix number `index` of `x`. oneDNN wants a sensible stride even along a size of 1.
dnnl::memory dnnl_matrix(const Tensor& x, int64_t index) {
  const int64_t rows = x.size(-2);
  const int64_t columns = x.size(-1);
  int64_t down = x.stride(-2);
  int64_t across = x.stride(-1);
  if (columns == 1) across = rows > 1 && down == 1 ? rows : 1;
  if (rows == 1) down = across == 1 ? columns : 1;
  return {{{rows, columns}, dnnl_type(x), {down, across}},
          engine(),
          x.raw_data() + matrix_offset(x, index) * size_of(x.dtype())};
}

/// Whether `x`'s matrices are single rows or columns with a stride other than 1. oneDNN 3.7 reads
/// and writes such vectors as if they were contiguous.
bool is_spread_vector(const Tensor& x) {
  const auto is_spread = [&](int along, int across) {
    return x.size(across) == 1 && x.size(along) > 1 && x.stride(along) != 1;
  };
  return is_spread(-1, -2) || is_spread(-2, -1);
}

Tensor without_gaps(const Tensor& x) {
  if (!is_spread_vector(x)) return x;
  Tensor dense = empty(x.shape(), x.dtype());
  copy(dense, x);
  return dense;
}

}  // namespace

bool has_bf16() {
  constexpr auto needed = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_bf16);
  static const bool has = (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & needed) == needed;
  return has;
}

void primitive_matmul(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate) try {
  if (is_spread_vector(out) || is_spread_vector(a) || is_spread_vector(b)) {
    const Tensor result = without_gaps(out);
    primitive_matmul(result, without_gaps(a), without_gaps(b), accumulate);
    if (is_spread_vector(out)) copy(out, result);
    return;
  }
  if (out.size(-1) > 1 && out.stride(-1) != 1) {  // The result must have contiguous rows.
    primitive_matmul(out.detach().transpose(), b.detach().transpose(), a.detach().transpose(),
                     accumulate);
    return;
  }
  dnnl::primitive_attr attributes = own_scratch();
  if (accumulate) {
    dnnl::post_ops add;
    add.append_sum();
    attributes.set_post_ops(add);
  }
  const auto layout = [](const Tensor& x) { return dnnl_matrix(x, 0).get_desc(); };
  const DnnlPrimitive product(
      describe_pass<dnnl::matmul>(attributes, std::tuple(layout(a), layout(b), layout(out))));
  for (int64_t i = 0; i < out.numel() / (out.size(-2) * out.size(-1)); ++i) {
    product.run({{DNNL_ARG_SRC, dnnl_matrix(a, i)},
                 {DNNL_ARG_WEIGHTS, dnnl_matrix(b, i)},
                 {DNNL_ARG_DST, dnnl_matrix(out, i)}});
  }
} catch (const dnnl::error& error) {
  throw Error("matmul: oneDNN failed on {} x {}: {}", a.shape(), b.shape(), error.what());
}

}  // namespace troupe::cpu
