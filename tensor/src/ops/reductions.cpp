#include "troupe/tensor/reductions.hpp"

#include <bitset>

#include "ops/operand_types.hpp"
#include "troupe/tensor/autograd.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/elementwise.hpp"

namespace troupe {
namespace {

using autograd::Gradients;
using autograd::Needs;
using autograd::record;
using autograd::Saved;

/// How a reduction divides a tensor's dimensions.
class Plan {
 public:
  Plan(std::string_view name, const Tensor& x, const Over& over) : name_(name), kept_(x.shape()) {
    std::bitset<max_rank> reduced;
    if (over.dims.empty()) reduced.set();
    for (const int64_t entry : over.dims) {
      const int dim = wrap_dim(name, entry, x.rank());
      if (reduced[dim]) throw ShapeError("{}: {} lists a dimension twice", name, over.dims);
      reduced.set(dim);
    }

    // The order is: the kept dimensions before the last reduced one, the reduced dimensions, and
    // the other kept dimensions. It needs no copy if the reduced dimensions are adjacent.
    int end = x.rank();
    while (end > 0 && !reduced[end - 1]) --end;
    for (int group = 0; group < 3; ++group) {
      for (int d = 0; d < x.rank(); ++d) {
        if (group != (d >= end ? 2 : static_cast<int>(reduced[d]))) continue;
        order_.push_back(d);
        sizes_[group] *= x.size(d);
        if (reduced[d]) {
          kept_[d] = 1;
        } else {
          dropped_.push_back(x.size(d));
        }
      }
    }
  }

  int64_t count() const { return sizes_[1]; }

  /// The reduction of `x` in its compute type, with the reduced dimensions kept, and no history.
  Tensor run(Reduction reduction, const Tensor& x) const {
    if (count() == 0 && reduction != Reduction::sum) {
      throw ShapeError("{}: {} has nothing to choose from", name_, x.shape());
    }
    const DType compute = compute_type(x.dtype());
    const bool positions = reduction == Reduction::argmax || reduction == Reduction::argmin;
    const Tensor out =
        empty({sizes_[0], sizes_[2]}, {positions ? DType::i64 : compute, x.device()});
    const Tensor in = x.detach().permute(order_).to(compute).contiguous().view(sizes_);
    backend(x.device()).reduce(reduction, out, in);
    return out.view(kept_);
  }

  Tensor finish(const Tensor& kept, bool keepdim) const {
    return keepdim ? kept : kept.view(dropped_);
  }

 private:
  std::string_view name_;
  Shape kept_;
  Shape dropped_;
  Dims order_;
  Shape sizes_{1, 1, 1};  // [outer, reduced, inner]
};

/// `x` in a type that keeps the precision of a long sum.
Tensor widened(std::string_view name, const Tensor& x) {
  expect_floating(name, x);
  return x.to(compute_type(x.dtype()));
}

Tensor extreme(std::string_view name, Reduction reduction, const Tensor& x, const Over& over,
               bool keepdim) {
  const Plan plan(name, x, over);
  const Tensor y = plan.run(reduction, x).to(x.dtype());
  const auto backward = [over, x = Saved(x), y = Saved(y)](const Tensor& grad, Needs) -> Gradients {
    const Tensor chosen = *x == *y;
    return {grad / sum(chosen, over, true) * chosen};
  };
  return plan.finish(record(name, {x}, y, backward), keepdim);
}

/// Running sums along `dim`, from its end if `reverse`, without history.
Tensor scanned(const Tensor& x, int dim, bool reverse) {
  const Tensor in = x.detach().to(compute_type(x.dtype())).contiguous();
  const Tensor out = empty_like(in);
  if (out.numel() > 0) {
    const Shape lines{x.shape().slice(0, dim).product(), x.size(dim), -1};
    backend(x.device()).cumsum(out.view(lines), in.view(lines), reverse);
  }
  return is_floating(x.dtype()) ? out.to(x.dtype()) : out;
}

}  // namespace

Tensor sum(const Tensor& x, const Over& over, bool keepdim) {
  const Plan plan("sum", x, over);
  const Tensor y = plan.run(Reduction::sum, x).to(is_floating(x.dtype()) ? x.dtype() : DType::i64);
  const auto backward = [shape = x.shape()](const Tensor& grad, Needs) -> Gradients {
    return {grad.expand(shape)};
  };
  return plan.finish(record("sum", {x}, y, backward), keepdim);
}

Tensor mean(const Tensor& x, const Over& over, bool keepdim) {
  const int64_t count = Plan("mean", x, over).count();
  return (sum(widened("mean", x), over, keepdim) / count).to(x.dtype());
}

Tensor var(const Tensor& x, const Over& over, bool keepdim, int correction) {
  const int64_t freedom = std::max<int64_t>(Plan("var", x, over).count() - correction, 0);
  const Tensor wide = widened("var", x);
  return (sum(square(wide - mean(wide, over, true)), over, keepdim) / freedom).to(x.dtype());
}

Tensor stddev(const Tensor& x, const Over& over, bool keepdim, int correction) {
  const Tensor variance = var(widened("stddev", x), over, keepdim, correction);
  // `relu` changes no value, but stops the infinite gradient that `sqrt` has at 0.
  return sqrt(relu(variance)).to(x.dtype());
}

Tensor norm(const Tensor& x, const Over& over, bool keepdim) {
  const Plan plan("norm", x, over);
  const Tensor squares = square(widened("norm", x.detach()));
  const Tensor y = sqrt(plan.run(Reduction::sum, squares)).to(x.dtype());
  const auto backward = [x = Saved(x), y = Saved(y)](const Tensor& grad, Needs) -> Gradients {
    return {*x * where(*y == 0, 0, grad / *y)};
  };
  return plan.finish(record("norm", {x}, y, backward), keepdim);
}

Tensor logsumexp(const Tensor& x, const Over& over, bool keepdim) {
  const Plan plan("logsumexp", x, over);
  const Tensor wide = widened("logsumexp", x);
  const Tensor largest =
      plan.count() > 0 ? plan.run(Reduction::max, wide) : zeros({}, wide.options());
  const Tensor shift = where(isfinite(largest), largest, 0);
  return plan.finish(log(sum(exp(wide - shift), over, true)) + shift, keepdim).to(x.dtype());
}

Tensor max(const Tensor& x, const Over& over, bool keepdim) {
  return extreme("max", Reduction::max, x, over, keepdim);
}

Tensor min(const Tensor& x, const Over& over, bool keepdim) {
  return extreme("min", Reduction::min, x, over, keepdim);
}

Tensor argmax(const Tensor& x, const Over& over, bool keepdim) {
  const Plan plan("argmax", x, over);
  return plan.finish(plan.run(Reduction::argmax, x), keepdim);
}

Tensor argmin(const Tensor& x, const Over& over, bool keepdim) {
  const Plan plan("argmin", x, over);
  return plan.finish(plan.run(Reduction::argmin, x), keepdim);
}

Tensor any(const Tensor& x, const Over& over, bool keepdim) {
  return sum(x != 0, over, keepdim) != 0;
}

Tensor all(const Tensor& x, const Over& over, bool keepdim) {
  return sum(x == 0, over, keepdim) == 0;
}

Tensor cumsum(const Tensor& x, int dim) {
  dim = wrap_dim("cumsum", dim, x.rank());
  return record(
      "cumsum", {x}, scanned(x, dim, false),
      [dim](const Tensor& grad, Needs) -> Gradients { return {scanned(grad, dim, true)}; });
}

Tensor sum_to(const Tensor& x, const Shape& shape) {
  if (x.shape() == shape) return x;
  if (broadcast("sum_to", x.shape(), shape) != x.shape()) {
    throw ShapeError("sum_to: {} does not broadcast to {}", shape, x.shape());
  }
  const int lead = x.rank() - shape.size();
  Dims dims;
  for (int d = 0; d < x.rank(); ++d) {
    if (d < lead || shape[d - lead] != x.size(d)) dims.push_back(d);
  }
  return sum(x, Over(dims), true).view(shape);
}

bool equal(const Tensor& a, const Tensor& b) {
  return a.shape() == b.shape() && all(a == b).item<bool>();
}

bool allclose(const Tensor& a, const Tensor& b, double rtol, double atol) {
  if (a.shape() != b.shape()) return false;
  const Tensor x = a.detach().to(DType::f64);
  const Tensor y = b.detach().to(DType::f64);
  const Tensor near = logical_and(isfinite(y), abs(x - y) <= atol + rtol * abs(y));
  return all(logical_or(x == y, near)).item<bool>();
}

}  // namespace troupe
