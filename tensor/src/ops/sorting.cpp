#include "troupe/tensor/sorting.hpp"

#include "core/layout.hpp"
#include "ops/operand_types.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/indexing.hpp"

namespace troupe {
namespace {

/// The positions of the first `count` entries of `dim`, once that is sorted.
Tensor first_in_order(const Tensor& x, int dim, int64_t count, bool descending) {
  const Tensor lines = x.detach().transpose(dim, -1).to(compute_type(x.dtype())).contiguous();
  Shape shape = lines.shape();
  shape.back() = count;
  const Tensor order = empty(shape, {DType::i64, x.device()});
  if (order.numel() > 0) backend(x.device()).argsort(as_rows(order), as_rows(lines), descending);
  return order.transpose(dim, -1).contiguous();
}

}  // namespace

Tensor argsort(const Tensor& x, int dim, bool descending) {
  dim = wrap_dim("argsort", dim, x.rank());
  return first_in_order(x, dim, x.size(dim), descending);
}

Sorted sort(const Tensor& x, int dim, bool descending) {
  const Tensor indices = argsort(x, wrap_dim("sort", dim, x.rank()), descending);
  return {gather(x, dim, indices), indices};
}

Sorted topk(const Tensor& x, int64_t k, int dim, bool largest) {
  dim = wrap_dim("topk", dim, x.rank());
  if (k < 0 || k > x.size(dim)) {
    throw ShapeError("topk: cannot take {} from dimension {} of {}; use a k from 0 to {}", k, dim,
                     x.shape(), x.size(dim));
  }
  const Tensor indices = first_in_order(x, dim, k, largest);
  return {gather(x, dim, indices), indices};
}

}  // namespace troupe
