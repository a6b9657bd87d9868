#include "troupe/tensor/indexing.hpp"

#include <fmt/ranges.h>

#include "core/block_bytes.hpp"
#include "ops/operand_types.hpp"
#include "troupe/tensor/autograd.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/elementwise.hpp"
#include "troupe/tensor/quantize.hpp"

namespace troupe {
namespace {

using autograd::Gradient;
using autograd::Gradients;
using autograd::Needs;
using autograd::record;
using autograd::Saved;

Shape resized(Shape shape, int dim, int64_t size) {
  shape[dim] = size;
  return shape;
}

/// Checks that each element of `index` has a line of `x` along `dim` to look into.
Tensor checked_index(std::string_view name, const Tensor& x, int dim, const Tensor& index) {
  bool fits = index.rank() == x.rank();
  for (int d = 0; fits && d < x.rank(); ++d) fits = d == dim || index.size(d) <= x.size(d);
  if (!fits) {
    throw ShapeError("{}: the index {} does not fit {} outside dimension {}", name, index.shape(),
                     x.shape(), dim);
  }
  expect_same_device(name, x, index);
  return as_index(name, index);
}

/// The column index minus the row index, for each element of `x`'s last two dimensions.
Tensor diagonals(std::string_view name, const Tensor& x) {
  if (x.rank() < 2) throw ShapeError("{}: {} is not a matrix", name, x.shape());
  return arange(x.size(-1), x.device()) - arange(x.size(-2), x.device()).unsqueeze(1);
}

/// The listed rows of a quantized table, in f32.
Tensor dequantized_rows(const Tensor& table, const Tensor& rows) {
  const Tensor bytes = index_select(block_bytes(table), 0, rows);
  const Shape shape{rows.numel(), table.size(1)};
  return dequantize({bytes.storage(), table.dtype(), shape, contiguous_strides(shape)});
}

}  // namespace

Tensor cat(const Tensors& parts, int dim) {
  if (parts.empty()) throw ShapeError("cat: there is nothing to join");
  const Tensor& first = parts.front();
  dim = wrap_dim("cat", dim, first.rank());
  std::vector<int64_t> sizes;
  int64_t total = 0;
  DType dtype = first.dtype();
  for (const Tensor& part : parts) {
    if (part.rank() != first.rank() ||
        resized(part.shape(), dim, 0) != resized(first.shape(), dim, 0)) {
      throw ShapeError("cat: {} and {} differ outside dimension {}", first.shape(), part.shape(),
                       dim);
    }
    expect_same_device("cat", first, part);
    total += sizes.emplace_back(part.size(dim));
    dtype = promote(dtype, part.dtype());
  }

  const Tensor out = empty(resized(first.shape(), dim, total), {dtype, first.device()});
  for (size_t i = 0; const Tensor& place : split(out, sizes, dim)) place.copy_(parts[i++].detach());
  return record("cat", parts, out, [sizes, dim](const Tensor& grad, Needs) {
    const Tensors grads = split(grad, sizes, dim);
    return Gradients(grads.begin(), grads.end());
  });
}

Tensor stack(const Tensors& parts, int dim) {
  if (parts.empty()) throw ShapeError("stack: there is nothing to join");
  Tensors slices;
  for (const Tensor& part : parts) {
    if (part.shape() != parts.front().shape()) {
      throw ShapeError("stack: {} and {} differ", parts.front().shape(), part.shape());
    }
    slices.push_back(part.unsqueeze(wrap_dim("stack", dim, part.rank() + 1)));
  }
  return cat(slices, dim);
}

Tensors split(const Tensor& x, const std::vector<int64_t>& sizes, int dim) {
  dim = wrap_dim("split", dim, x.rank());
  const Tensor whole = x.detach();
  Tensors parts;
  int64_t start = 0;
  for (const int64_t size : sizes) {
    if (size < 0 || size > x.size(dim) - start) break;
    parts.push_back(whole.narrow(dim, start, size));
    start += size;
  }
  if (parts.size() != sizes.size() || start != x.size(dim)) {
    throw ShapeError("split: the sizes {} do not add up to dimension {} of {}", sizes, dim,
                     x.shape());
  }

  const auto backward = [sizes, dim, shape = x.shape(), options = x.options()](Tensors grads,
                                                                               Needs) -> Gradients {
    for (size_t i = 0; i < grads.size(); ++i) {
      if (!grads[i].defined()) grads[i] = zeros({}, options).expand(resized(shape, dim, sizes[i]));
    }
    return {cat(grads, dim)};
  };
  return record("split", {x}, std::move(parts), backward);
}

Tensors chunk(const Tensor& x, int64_t count, int dim) {
  if (count < 1) throw ShapeError("chunk: the count is {}, but must be positive", count);
  const int64_t n = x.size(wrap_dim("chunk", dim, x.rank()));
  std::vector<int64_t> sizes(count, n / count);
  for (int64_t i = 0; i < n % count; ++i) ++sizes[i];
  return split(x, sizes, dim);
}

Tensors unbind(const Tensor& x, int dim) {
  Tensors parts = split(x, std::vector<int64_t>(x.size(wrap_dim("unbind", dim, x.rank())), 1), dim);
  for (Tensor& part : parts) part = part.squeeze(dim);
  return parts;
}

Tensor gather(const Tensor& x, int dim, const Tensor& index) {
  dim = wrap_dim("gather", dim, x.rank());
  const Tensor positions = checked_index("gather", x, dim, index);
  const Tensor out = empty(index.shape(), x.options());
  backend(x.device()).gather(out, x, dim, positions);
  const bool takes_rows = x.rank() == 2 && dim == 0 && out.numel() > 0 &&
                          out.size(1) == x.size(1) && positions.stride(1) == 0;
  return record(
      "gather", {x}, out, [dim, takes_rows, at = Saved(positions)](const Tensor& grad, Needs) {
        // As a recipe, an embedding's gradient touches only the rows that were looked up.
        const auto recipe = [=](const Tensor& sum, bool accumulate) {
          if (!accumulate) sum.copy_(0);
          backend(sum.device()).scatter_add(sum, dim, *at, grad);
        };
        return Gradients{
            Gradient(recipe, takes_rows ? RowGradient{at->select(1, 0), grad} : RowGradient{})};
      });
}

Tensor scatter_add(const Tensor& x, int dim, const Tensor& index, const Tensor& source) {
  dim = wrap_dim("scatter_add", dim, x.rank());
  const Tensor positions = checked_index("scatter_add", x, dim, index);
  expect_same_options("scatter_add", x, source);
  if (source.shape() != index.shape()) {
    throw ShapeError("scatter_add: the source {} and the index {} differ", source.shape(),
                     index.shape());
  }
  const Tensor out = x.detach().clone();
  backend(x.device()).scatter_add(out, dim, positions, source);
  return record("scatter_add", {x, source}, out,
                [dim, at = Saved(positions)](const Tensor& grad, Needs needs) -> Gradients {
                  return {grad, needs[1] ? gather(grad, dim, *at) : Tensor()};
                });
}

Tensor index_select(const Tensor& x, int dim, const Tensor& index) {
  dim = wrap_dim("index_select", dim, x.rank());
  if (index.rank() != 1) throw ShapeError("index_select: the index {} is no list", index.shape());
  Shape along;
  for (int d = 0; d < x.rank(); ++d) along.push_back(d == dim ? index.numel() : 1);
  const Tensor positions = as_index("index_select", index).view(along);
  return gather(x, dim, positions.expand(resized(x.shape(), dim, index.numel())));
}

Tensor embedding(const Tensor& ids, const Tensor& table) {
  if (table.rank() != 2) throw ShapeError("embedding: the table {} is no matrix", table.shape());
  const Tensor list = as_index("embedding", ids).flatten();
  const Tensor rows =
      is_quantized(table.dtype()) ? dequantized_rows(table, list) : index_select(table, 0, list);
  Shape shape = ids.shape();
  shape.push_back(rows.size(1));
  return rows.view(shape);
}

Tensor one_hot(const Tensor& ids, int64_t classes) {
  const Tensor positions = as_index("one_hot", ids).unsqueeze(-1);
  const Tensor blank = zeros(resized(positions.shape(), ids.rank(), classes), positions.options());
  return scatter_add(blank, -1, positions, ones_like(positions));
}

Tensor tril(const Tensor& x, int64_t diagonal) {
  return where(diagonals("tril", x) <= diagonal, x, false);
}

Tensor triu(const Tensor& x, int64_t diagonal) {
  return where(diagonals("triu", x) >= diagonal, x, false);
}

}  // namespace troupe
