// The members of Tensor that give another view of the same memory.

#include <optional>

#include "troupe/tensor/autograd.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/reductions.hpp"

namespace troupe {
namespace {

using autograd::Gradients;
using autograd::Needs;
using autograd::record;

Tensor restride(const Tensor& x, const Shape& shape, const Strides& strides, int64_t skip = 0) {
  return {x.storage(), x.dtype(), shape, strides, x.offset() + skip};
}

/// `wanted`, with its -1 worked out.
Shape resolve(std::string_view operation, const Shape& have, const Shape& wanted) {
  Shape shape = wanted;
  const auto unknown = static_cast<int>(std::ranges::find(wanted, -1) - wanted.begin());
  if (unknown < shape.size()) {
    shape[unknown] = 1;
    shape[unknown] = have.product() / std::max<int64_t>(shape.product(), 1);
  }
  if (shape.product() != have.product()) {
    throw ShapeError("{}: the {} elements of {} do not make {}", operation, have.product(), have,
                     wanted);
  }
  return shape;
}

/// The strides under which `x`'s memory reads as `shape`, if there are any. From the back, each run
/// of old dimensions that is evenly spaced in memory must split into whole new dimensions.
std::optional<Strides> strides_for(const Tensor& x, const Shape& shape) {
  Strides strides = contiguous_strides(shape);
  if (x.is_contiguous()) return strides;
  int old = x.rank() - 1;
  int64_t run = 1;     // Elements of the present run that no new dimension has taken.
  int64_t stride = 1;  // The distance between them.
  for (int d = shape.size() - 1; d >= 0; --d) {
    for (; run % shape[d] != 0; --old) {
      if (x.size(old) == 1) continue;
      if (run == 1) stride = x.stride(old);
      if (x.stride(old) != run * stride) return std::nullopt;
      run *= x.size(old);
    }
    strides[d] = stride;
    stride *= shape[d];
    run /= shape[d];
  }
  return strides;
}

Tensor reshaped(const Tensor& x, const Shape& shape, const Strides& strides) {
  return record(
      "view", {x}, restride(x, shape, strides),
      [old = x.shape()](const Tensor& grad, Needs) -> Gradients { return {grad.reshape(old)}; });
}

}  // namespace

Tensor Tensor::view(const Shape& shape) const {
  const Shape resolved = resolve("view", this->shape(), shape);
  const auto new_strides = strides_for(*this, resolved);
  if (!new_strides) {
    throw ShapeError("view: {} with strides {} has no view as {}; use reshape", this->shape(),
                     strides(), shape);
  }
  return reshaped(*this, resolved, *new_strides);
}

Tensor Tensor::reshape(const Shape& shape) const {
  const Shape resolved = resolve("reshape", this->shape(), shape);
  const auto new_strides = strides_for(*this, resolved);
  return new_strides ? reshaped(*this, resolved, *new_strides) : clone().view(resolved);
}

Tensor Tensor::flatten(int first, int last) const {
  if (rank() == 0) return view({1});
  first = wrap_dim("flatten", first, rank());
  last = wrap_dim("flatten", last, rank());
  if (first > last) throw ShapeError("flatten: dimension {} comes after {}", first, last);
  Shape flat = shape();
  flat[first] = shape().slice(first, last + 1).product();
  for (int d = last; d > first; --d) flat.erase(d);
  return reshape(flat);
}

Tensor Tensor::unsqueeze(int dim) const {
  Shape longer = shape();
  longer.insert(wrap_dim("unsqueeze", dim, rank() + 1), 1);
  return view(longer);
}

Tensor Tensor::squeeze(int dim) const {
  dim = wrap_dim("squeeze", dim, rank());
  Shape shorter = shape();
  if (shorter[dim] == 1) shorter.erase(dim);
  return view(shorter);
}

Tensor Tensor::permute(const Dims& order) const {
  Shape new_shape;
  Strides new_strides;
  Dims inverse = shape();
  unsigned seen = 0;
  for (const int64_t entry : order) {
    const int dim = wrap_dim("permute", entry, rank());
    seen |= 1U << dim;
    inverse[dim] = new_shape.size();
    new_shape.push_back(size(dim));
    new_strides.push_back(stride(dim));
  }
  if (order.size() != rank() || seen + 1 != 1U << rank()) {
    throw ShapeError("permute: {} does not list each dimension of {} once", order, shape());
  }
  return record(
      "permute", {*this}, restride(*this, new_shape, new_strides),
      [inverse](const Tensor& grad, Needs) -> Gradients { return {grad.permute(inverse)}; });
}

Tensor Tensor::transpose(int a, int b) const {
  Dims order;
  for (int d = 0; d < rank(); ++d) order.push_back(d);
  std::swap(order[wrap_dim("transpose", a, rank())], order[wrap_dim("transpose", b, rank())]);
  return permute(order);
}

Tensor Tensor::expand(const Shape& shape) const {
  if (shape == this->shape()) return *this;
  const int lead = shape.size() - rank();
  Shape new_shape = shape;
  Strides new_strides;
  bool valid = lead >= 0;
  for (int d = 0; valid && d < shape.size(); ++d) {
    const bool kept = d >= lead && (shape[d] == -1 || shape[d] == size(d - lead));
    if (kept) new_shape[d] = size(d - lead);
    new_strides.push_back(kept ? stride(d - lead) : 0);
    valid = kept || d < lead || size(d - lead) == 1;
  }
  if (!valid) throw ShapeError("expand: {} does not broadcast to {}", this->shape(), shape);
  return record("expand", {*this}, restride(*this, new_shape, new_strides),
                [old = this->shape()](const Tensor& grad, Needs) -> Gradients {
                  return {sum_to(grad, old)};
                });
}

Tensor Tensor::slice(int dim, int64_t start, int64_t stop, int64_t step) const {
  dim = wrap_dim("slice", dim, rank());
  if (step < 1) throw ShapeError("slice: the step is {}, but must be positive", step);
  const auto bound = [n = size(dim)](int64_t i) {
    return std::clamp<int64_t>(i < 0 ? i + n : i, 0, n);
  };
  start = bound(start);
  stop = bound(stop);
  Shape new_shape = shape();
  Strides new_strides = strides();
  new_shape[dim] = start < stop ? 1 + (stop - start - 1) / step : 0;
  if (new_shape[dim] > 1) new_strides[dim] *= step;
  return record("slice", {*this}, restride(*this, new_shape, new_strides, start * stride(dim)),
                [=, old = shape()](const Tensor& grad, Needs) -> Gradients {
                  const Tensor whole = zeros(old, grad.options());
                  whole.slice(dim, start, stop, step).copy_(grad);
                  return {whole};
                });
}

Tensor Tensor::narrow(int dim, int64_t start, int64_t length) const {
  const int64_t n = size(wrap_dim("narrow", dim, rank()));
  const int64_t first = start < 0 ? start + n : start;
  if (first < 0 || length < 0 || length > n - first) {
    throw ShapeError("narrow: dimension {} of {} has no {} entries from {}", dim, shape(), length,
                     start);
  }
  return slice(dim, first, first + length);
}

Tensor Tensor::select(int dim, int64_t index) const {
  dim = wrap_dim("select", dim, rank());
  if (index < -size(dim) || index >= size(dim)) {
    throw ShapeError("select: dimension {} of {} has no entry {}", dim, shape(), index);
  }
  return narrow(dim, index, 1).squeeze(dim);
}

}  // namespace troupe
