#include "troupe/tensor/rearranging.hpp"

#include <algorithm>
#include <bitset>

#include <fmt/ranges.h>

#include "troupe/tensor/autograd.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/elementwise.hpp"
#include "troupe/tensor/indexing.hpp"

namespace troupe {
namespace {

using autograd::Gradients;
using autograd::Needs;
using autograd::record;

Tensor rolled_along(const Tensor& x, int64_t shift, int dim) {
  const int64_t n = x.size(dim);
  const int64_t wrapped = n == 0 ? 0 : (shift % n + n) % n;
  const Tensors parts = split(x, {n - wrapped, wrapped}, dim);
  return cat({parts[1], parts[0]}, dim);
}

/// How `pad` changes one dimension. All four numbers are at least 0.
struct Margins {
  int dim = 0;
  int64_t before = 0, after = 0;
  int64_t cropped_before = 0, cropped_after = 0;

  Tensor crop(const Tensor& x) const {
    const int64_t cropped = cropped_before + cropped_after;
    return cropped == 0 ? x : x.narrow(dim, cropped_before, x.size(dim) - cropped);
  }
};

std::vector<Margins> margins_of(const Tensor& x, const std::vector<int64_t>& widths) {
  if (widths.size() % 2 != 0 || std::ssize(widths) / 2 > x.rank()) {
    throw ShapeError(
        "pad: the widths {} do not fit {}; give two for each dimension to pad, from the last",
        widths, x.shape());
  }
  constexpr int64_t widest = INT64_MAX / 4;  // So that no sum of sizes overflows.
  std::vector<Margins> all;
  for (size_t i = 0; i < widths.size(); i += 2) {
    const int dim = x.rank() - 1 - static_cast<int>(i / 2);
    const auto part = [&](size_t side, int64_t sign) {
      return std::max<int64_t>(sign * std::clamp(widths[i + side], -widest, widest), 0);
    };
    const Margins& margins =
        all.emplace_back(Margins{dim, part(0, 1), part(1, 1), part(0, -1), part(1, -1)});
    if (margins.cropped_before + margins.cropped_after > x.size(dim)) {
      throw ShapeError("pad: the widths {} crop more than dimension {} of {} has; crop at most {}",
                       widths, dim, x.shape(), x.size(dim));
    }
  }
  return all;
}

Tensor pad_with_value(const Tensor& x, const std::vector<Margins>& all, const Operand& value) {
  Tensor kept = x;
  for (const Margins& margins : all) kept = margins.crop(kept);
  Shape shape = kept.shape();
  for (const Margins& margins : all) shape[margins.dim] += margins.before + margins.after;
  const auto inside = [all, sizes = kept.shape()](Tensor padded) {
    for (const Margins& m : all) padded = padded.narrow(m.dim, m.before, sizes[m.dim]);
    return padded;
  };
  const Tensor out = full(shape, value, x.options());
  inside(out).copy_(kept.detach());
  return record("pad", {kept}, out,
                [inside](const Tensor& grad, Needs) -> Gradients { return {inside(grad)}; });
}

/// The `width` entries that `mode` puts at one end of `dim`.
Tensor margin_from(const Tensor& x, int dim, int64_t width, bool is_before, PadMode mode) {
  const int64_t n = x.size(dim);
  if (mode == PadMode::replicate) {
    if (n == 0) {
      throw ShapeError("pad: dimension {} of {} has nothing to replicate; pad with a constant", dim,
                       x.shape());
    }
    Shape shape = x.shape();
    shape[dim] = width;
    return x.narrow(dim, is_before ? 0 : n - 1, 1).expand(shape);
  }
  const bool reflects = mode == PadMode::reflect;
  if (const int64_t most = std::max<int64_t>(reflects ? n - 1 : n, 0); width > most) {
    throw ShapeError("pad: cannot {} {} entries of dimension {} of {}; use a width of at most {}",
                     reflects ? "reflect" : "wrap", width, dim, x.shape(), most);
  }
  if (reflects) return flip(x.narrow(dim, is_before ? 1 : n - 1 - width, width), {dim});
  return x.narrow(dim, is_before ? n - width : 0, width);
}

// As in PyTorch, only circular padding leaves out the entries that are cropped at the other end.
Tensor pad_from_itself(const Tensor& x, const Margins& margins, PadMode mode) {
  const Tensor kept = margins.crop(x);
  const Tensor& source = mode == PadMode::circular ? kept : x;
  Tensors parts;
  if (margins.before > 0)
    parts.push_back(margin_from(source, margins.dim, margins.before, true, mode));
  parts.push_back(kept);
  if (margins.after > 0)
    parts.push_back(margin_from(source, margins.dim, margins.after, false, mode));
  return cat(parts, margins.dim);
}

}  // namespace

Tensor flip(const Tensor& x, const Dims& dims) {
  if (dims.empty()) return x.clone();
  std::bitset<max_rank> flipped;
  Tensor out = x.detach();
  for (const int64_t entry : dims) {
    const int dim = wrap_dim("flip", entry, x.rank());
    if (flipped[dim]) throw ShapeError("flip: {} lists a dimension twice; list it once", dims);
    flipped.set(dim);
    out = index_select(out, dim, arange(x.size(dim) - 1, -1, -1, x.device()));
  }
  return record("flip", {x}, out,
                [dims](const Tensor& grad, Needs) -> Gradients { return {flip(grad, dims)}; });
}

Tensor roll(const Tensor& x, const Dims& shifts, const Dims& dims) {
  if (shifts.size() != std::max(dims.size(), 1)) {
    throw ShapeError(
        "roll: the shifts {} do not fit the dimensions {}; give one shift for each, or one in all",
        shifts, dims);
  }
  if (dims.empty()) return rolled_along(x.reshape({x.numel()}), shifts[0], 0).view(x.shape());
  Tensor out = x;
  for (int i = 0; i < dims.size(); ++i) {
    out = rolled_along(out, shifts[i], wrap_dim("roll", dims[i], x.rank()));
  }
  return out;
}

Tensor repeat(const Tensor& x, const Dims& counts) {
  if (counts.size() < x.rank() || std::ranges::any_of(counts, [](int64_t n) { return n < 0; })) {
    throw ShapeError(
        "repeat: the counts {} do not fit {}; give a count of 0 or more for each dimension", counts,
        x.shape());
  }
  Shape shape = x.shape();
  while (shape.size() < counts.size()) shape.insert(0, 1);
  if (std::ranges::count(counts, 1) == counts.size()) return x.clone().view(shape);
  Tensor out = x;
  for (int dim = shape.size() - 1; dim >= 0; --dim) {
    if (counts[dim] == 1) continue;
    const int64_t outer = shape.slice(0, dim).product();
    const int64_t tile = shape.slice(dim, shape.size()).product();
    shape[dim] = Shape{shape[dim], counts[dim]}.product();
    out = out.reshape({outer, 1, tile}).expand({outer, counts[dim], tile}).clone().view(shape);
  }
  return out;
}

Tensor pad(const Tensor& x, const std::vector<int64_t>& widths, PadMode mode,
           const Operand& value) {
  const std::vector<Margins> all = margins_of(x, widths);
  if (value.is_tensor()) throw TypeError("pad: the value is a tensor; give a number");
  if (mode == PadMode::constant) return pad_with_value(x, all, value);
  const bool is_zero = std::ranges::all_of(std::span(value.raw_data(), size_of(value.dtype())),
                                           [](std::byte b) { return b == std::byte{}; });
  if (!is_zero) throw InputError("pad: only PadMode::constant takes a value; leave the value out");
  Tensor out = all.empty() ? x.clone() : x;
  for (const Margins& margins : all) out = pad_from_itself(out, margins, mode);
  return out;
}

}  // namespace troupe
