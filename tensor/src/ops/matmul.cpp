#include "troupe/tensor/matmul.hpp"

#include "core/layout.hpp"
#include "ops/operand_types.hpp"
#include "troupe/tensor/autograd.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/reductions.hpp"

namespace troupe {
namespace {

using autograd::Gradient;
using autograd::Gradients;
using autograd::Needs;
using autograd::record;
using autograd::Saved;

/// Whether the last two dimensions have contiguous rows or columns that do not overlap.
bool is_packed(const Tensor& x) {
  const auto along = [&](int inner, int outer) {
    return (x.size(inner) == 1 || x.stride(inner) == 1) &&
           (x.size(outer) == 1 || x.stride(outer) >= x.size(inner));
  };
  return along(-1, -2) || along(-2, -1);
}

Shape matrices(Shape batch, int64_t rows, int64_t columns) {
  batch.push_back(rows);
  batch.push_back(columns);
  return batch;
}

/// out = a b, or out += a b, for any layouts and types, with `a` and `b` broadcast to `out`.
void multiply(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate) {
  const DType compute = compute_type(out.dtype());
  const bool narrow = a.dtype() == DType::bf16 && b.dtype() == DType::bf16 && compute == DType::f32;
  if (!is_packed(out) || (out.dtype() != compute && !(narrow && out.dtype() == DType::bf16))) {
    const Tensor product = empty(out.shape(), {compute, out.device()});
    multiply(product, a, b, false);
    Gradient(product).write(out, accumulate);
    return;
  }
  const auto prepared = [&](const Tensor& operand) {
    const Tensor x = narrow ? operand.detach() : operand.detach().to(compute);
    const Shape batch = out.shape().slice(0, out.rank() - 2);
    return (is_packed(x) ? x : x.clone()).expand(matrices(batch, x.size(-2), x.size(-1)));
  };
  backend(out.device()).matmul(out, prepared(a), prepared(b), accumulate);
}

Tensor product(const Tensor& a, const Tensor& b, DType dtype) {
  const Shape batch =
      broadcast("matmul", a.shape().slice(0, a.rank() - 2), b.shape().slice(0, b.rank() - 2));
  const Tensor out = empty(matrices(batch, a.size(-2), b.size(-1)), {dtype, a.device()});
  multiply(out, a, b, false);
  return out;
}

/// The leading dimensions of `x` become the rows of one large product. `weight` is [in, out], or
/// [out, in] if `transposed`.
Tensor project(std::string_view name, const Tensor& x, const Tensor& weight, const Tensor& bias,
               bool transposed) {
  const auto oriented = [transposed](const Tensor& w) { return transposed ? w.transpose() : w; };
  if (x.rank() == 0 || weight.rank() != 2 || x.size(-1) != weight.size(transposed ? 1 : 0)) {
    throw ShapeError("{}: {} does not fit the weight {}", name, x.shape(), weight.shape());
  }
  const DType type = product_type(name, {x, weight, bias});
  Shape shape = x.shape();
  shape.back() = weight.size(transposed ? 0 : 1);

  const Tensor rows = as_rows(x.detach().to(type));
  const Tensor out = empty(shape, {type, x.device()});
  if (bias.defined() && bias.shape() != Shape{shape.back()}) {
    throw ShapeError("{}: the bias {} does not fit the weight {}", name, bias.shape(),
                     weight.shape());
  }
  const Tensor matrix = oriented(weight.detach().to(type));
  if (bias.defined() && type == DType::f32 && is_packed(rows) && is_packed(matrix)) {
    backend(out.device()).affine(as_rows(out), rows, matrix, bias.detach());
  } else {
    if (bias.defined()) out.copy_(bias.detach());
    multiply(as_rows(out), rows, matrix, bias.defined());
  }

  // Backward rounds the weight again, since keeping a rounded copy for each microbatch in flight
  // would take much memory.
  const auto backward = [oriented, type, shape = x.shape(), x_type = x.dtype(), w = Saved(weight),
                         rows = Saved(weight.requires_grad() ? rows : Tensor())](const Tensor& grad,
                                                                                 Needs needs) {
    const Tensor g = as_rows(grad);
    Gradients gradients(3);
    if (needs[0]) gradients[0] = product(g, oriented(w->to(type)).transpose(), x_type).view(shape);
    if (needs[1]) {
      gradients[1] = Gradient([=](const Tensor& sum, bool accumulate) {
        multiply(oriented(sum), rows->transpose(), g, accumulate);
      });
    }
    if (needs[2]) gradients[2] = sum(g.to(compute_type(type)), 0);
    return gradients;
  };
  return record(name, {x, weight, bias}, out, backward);
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b) {
  if (a.rank() == 0 || b.rank() == 0 || a.size(-1) != b.size(b.rank() == 1 ? 0 : -2)) {
    throw ShapeError("matmul: {} and {} do not multiply", a.shape(), b.shape());
  }
  if (b.rank() == 1) return matmul(a, b.unsqueeze(1)).squeeze(-1);
  if (b.rank() == 2) return project("matmul", a, b, {}, false);
  if (a.rank() == 1) return matmul(a.unsqueeze(0), b).squeeze(-2);

  const DType type = product_type("matmul", {a, b});
  if (a.dtype() != type || b.dtype() != type) return matmul(a.to(type), b.to(type));
  return record("matmul", {a, b}, product(a, b, type),
                [type, a = Saved(a), b = Saved(b)](const Tensor& grad, Needs needs) {
                  Gradients gradients(2);
                  if (needs[0])
                    gradients[0] = sum_to(product(grad, b->transpose(), type), a->shape());
                  if (needs[1])
                    gradients[1] = sum_to(product(a->transpose(), grad, type), b->shape());
                  return gradients;
                });
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  return project("linear", x, weight, bias, true);
}

Tensor affine(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  return project("affine", x, weight, bias, false);
}

}  // namespace troupe
