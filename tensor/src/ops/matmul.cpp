#include "troupe/tensor/matmul.hpp"

#include "core/layout.hpp"
#include "ops/operand_types.hpp"
#include "troupe/tensor/autograd.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/precision.hpp"
#include "troupe/tensor/quantize.hpp"
#include "troupe/tensor/reductions.hpp"
#include "troupe/tensor/shared_input.hpp"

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

/// A matrix that rows are multiplied by: [in, out], or [out, in] if `transposed`.
struct Weight {
  Tensor stored;
  bool transposed;

  /// Counts numbers, where a quantized tensor counts blocks.
  int64_t size(int dim) const {
    return stored.size(dim) * (dim == 1 && is_quantized(stored.dtype()) ? quantization_block : 1);
  }
  int64_t inputs() const { return size(transposed ? 1 : 0); }
  int64_t outputs() const { return size(transposed ? 0 : 1); }
  /// Whether it is frozen in fewer bits than f32, and stands for the f32 that it widens to.
  bool is_narrow() const {
    const DType type = stored.dtype();
    return !stored.requires_grad() &&
           (type == DType::f16 || type == DType::bf16 || is_quantized(type));
  }
};

/// Lets the back end compute out = start + rows weight from the stored weight, if it can.
bool project_stored(const Tensor& out, const Tensor& rows, const Weight& weight,
                    const Tensor& start) {
  const bool is_f32_sum = rows.dtype() == DType::f32 || rows.dtype() == DType::bf16;
  if (!is_f32_sum || out.numel() == 0 || rows.numel() == 0) return false;
  if (out.dtype() != DType::f32 && out.dtype() != rows.dtype()) return false;
  const Tensor matrix = weight.stored.detach();
  const auto packed = [](const Tensor& x) { return is_packed(x) ? x : x.clone(); };
  const DType start_type = out.device().is_cpu() ? DType::f32 : out.dtype();
  return backend(out.device())
      .project({out, packed(rows),
                is_quantized(matrix.dtype()) ? with_contiguous_rows(matrix) : packed(matrix),
                weight.transposed,
                start.defined() ? with_contiguous_rows(start.to(start_type)).expand(out.shape())
                                : start});
}

/// out = start + rows weight, with the weight converted to the type of `rows`. `start` is undefined
/// or broadcasts.
void project_rows(const Tensor& out, const Tensor& rows, const Weight& weight,
                  const Tensor& start) {
  // Only the CPU converts a weight while it multiplies.
  const Weight ready{out.device().is_cpu() ? weight.stored : weight_as(weight.stored, rows.dtype()),
                     weight.transposed};
  if (project_stored(out, rows, ready, start.defined() ? start.to(out.dtype()) : start)) return;
  if (start.defined()) out.copy_(start);
  if (out.numel() == 0) return;
  const Tensor matrix = weight_as(ready.stored, rows.dtype());
  multiply(out, rows, weight.transposed ? matrix.transpose() : matrix, start.defined());
}

/// `back` is the weight, transposed. A shared input gets a recipe, whose sums are contiguous.
Gradient rows_gradient(const Tensor& grad, const Weight& back, const Shape& shape,
                       TensorOptions options, bool is_shared) {
  const auto recipe = [=](const Tensor& sum, bool accumulate) {
    project_rows(as_rows(sum), grad, back, accumulate ? as_rows(sum) : Tensor());
  };
  if (is_shared) return Gradient(recipe);
  const Tensor gradient = empty(shape, options);
  recipe(gradient, false);
  return gradient;
}

DType projection_type(std::string_view name, const Tensor& x, const Weight& weight,
                      const Tensor& bias) {
  const bool widens = x.dtype() == DType::f32 ||
                      (x.dtype() == DType::bf16 && current_precision() == Precision::bf16);
  if (!widens || !weight.is_narrow()) return product_type(name, {x, weight.stored, bias});
  expect_same_device(name, x, weight.stored);
  return product_type(name, {x, bias});
}

/// The leading dimensions of `x` become the rows of one large product. `bias` is one row, or a
/// whole result if `is_full`.
Tensor project(std::string_view name, const Tensor& x, const Weight& weight, const Tensor& bias,
               bool is_full = false) {
  if (x.rank() == 0 || weight.stored.rank() != 2 || x.size(-1) != weight.inputs()) {
    throw ShapeError("{}: {} does not fit the weight {}", name, x.shape(), weight.stored.shape());
  }
  const DType type = projection_type(name, x, weight, bias);
  Shape shape = x.shape();
  shape.back() = weight.outputs();
  if (is_full && bias.shape() != shape) {
    throw ShapeError("{}: the start {} is not the product's {}", name, bias.shape(), shape);
  }
  if (!is_full && bias.defined() && bias.shape() != Shape{shape.back()}) {
    throw ShapeError("{}: the bias {} does not fit the weight {}", name, bias.shape(),
                     weight.stored.shape());
  }
  const Tensor rows = as_rows(x.detach().to(type));
  const Tensor out = empty(shape, {type, x.device()});
  project_rows(as_rows(out), rows, weight, bias.defined() ? as_rows(bias.detach()) : bias);

  // Backward converts the weight again, since keeping a copy for each microbatch in flight would
  // take much memory. Only the weight's gradient needs the rows.
  const bool is_shared = autograd::is_recorded({x}) && is_shared_input(autograd::gradient_edge(x));
  const auto backward = [type, is_full, is_shared, transposed = weight.transposed,
                         shape = x.shape(), options = x.options(), w = Saved(weight.stored),
                         rows = Saved(weight.stored.requires_grad() ? rows : Tensor())](
                            const Tensor& grad, Needs needs) {
    const Tensor g = as_rows(grad);
    Gradients gradients(3);
    if (needs[0]) gradients[0] = rows_gradient(g, {*w, !transposed}, shape, options, is_shared);
    if (needs[1]) {
      gradients[1] = Gradient([=](const Tensor& sum, bool accumulate) {
        multiply(transposed ? sum.transpose() : sum, rows->transpose(), g, accumulate);
      });
    }
    if (needs[2]) gradients[2] = is_full ? grad : sum(g.to(compute_type(type)), 0);
    return gradients;
  };
  return record(name, {x, weight.stored, bias}, out, backward);
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b) {
  if (a.rank() == 0 || b.rank() == 0 || a.size(-1) != b.size(b.rank() == 1 ? 0 : -2)) {
    throw ShapeError("matmul: {} and {} do not multiply", a.shape(), b.shape());
  }
  if (b.rank() == 1) return matmul(a, b.unsqueeze(1)).squeeze(-1);
  if (b.rank() == 2) return project("matmul", a, {b, false}, {});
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
  return project("linear", x, {weight, true}, bias);
}

Tensor add_linear(const Tensor& start, const Tensor& x, const Tensor& weight) {
  return project("add_linear", x, {weight, true}, start, true);
}

Tensor affine(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  return project("affine", x, {weight, false}, bias);
}

}  // namespace troupe
