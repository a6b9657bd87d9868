// The three results of a convolution in f32, band by band; lowering.hpp has the method.

#include <algorithm>
#include <span>

#include "cpu/backend.hpp"
#include "cpu/blocking.hpp"
#include "cpu/convolution/lowering.hpp"
#include "cpu/gemm/gemm.hpp"
#include "cpu/parallel.hpp"
#include "cpu/simd/simd.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::cpu {
namespace {

using Floats = Matrix<float>;

/// Calls `visit(weight, filter, tap)` for each element of `weights`, in its order of memory. With
/// `mirrored`, the two are those of the convolution that gives the input's gradient: the channels
/// are its filters, and the window is turned round.
void each_weight(const ConvolutionArgs& args, bool mirrored, const auto& visit) {
  const Tensor& weights = args.parts[ConvolutionArgs::weight];
  const auto [all_filters, channels, height, width] =
      std::tuple(weights.size(0), weights.size(1), weights.size(2), weights.size(3));
  const int64_t filters = all_filters / args.groups;
  const int64_t direction = mirrored ? -1 : 1;
  const int64_t row_taps = (mirrored ? filters : channels) * width;
  auto* weight = weights.data<float>();
  for (int64_t f = 0; f < all_filters; ++f) {
    const int64_t last_tap = (height - 1) * row_taps + f % filters * width + width - 1;
    const int64_t first_channel = f / filters * channels;
    for (int64_t c = 0; c < channels; ++c) {
      const int64_t filter = mirrored ? first_channel + c : f;
      const int64_t first = mirrored ? last_tap : c * width;
      for (int64_t ky = 0; ky < height; ++ky) {
        for (int64_t kx = 0; kx < width; ++kx)
          visit(*weight++, filter, first + direction * (ky * row_taps + kx));
      }
    }
  }
}

/// [filters of all groups, taps], in the order of the lines.
Tensor weight_matrix(const ConvolutionArgs& args, const ConvolutionGeometry& geometry,
                     bool mirrored) {
  Tensor matrix = empty({args.groups * geometry.filters, spread_stride(geometry.taps())});
  each_weight(args, mirrored, [to = Floats::of(matrix)](float weight, int64_t filter, int64_t tap) {
    to.row(filter)[tap] = weight;
  });
  return matrix;
}

Floats of_group(const Tensor& weights, const ConvolutionGeometry& geometry, const Band& band) {
  return Floats::of(weights).part(band.group * geometry.filters, 0, geometry.filters,
                                  geometry.taps());
}

/// Threads take whole items if there are enough, and otherwise they share each product.
void each_lowering(const ConvolutionGeometry& geometry, int64_t items, const auto& visit) {
  const int64_t cost = geometry.band_cost() * std::ssize(geometry.bands) / items;
  parallel_for(items, 2 * items > thread_budget() ? cost : 0, [&](int64_t begin, int64_t end) {
    Lowering lowering(geometry);
    for (int64_t item = begin; item < end; ++item) visit(lowering, item);
  });
}

void write_output(const ConvolutionGeometry& geometry, const Tensor& weights) {
  each_lowering(geometry, std::ssize(geometry.bands), [&](Lowering& lowering, int64_t index) {
    const Band& band = geometry.bands[index];
    lowering.write_output(band, of_group(weights, geometry, band));
  });
}

// Fixed shares of the bands each have their own sums, so that the total does not depend on the
// threads.
void write_weight_gradient(const ConvolutionArgs& args) {
  const ConvolutionGeometry geometry(args);
  const int64_t bands = std::ssize(geometry.bands) / args.groups;
  const int64_t size = args.groups * geometry.taps() * geometry.filters;
  const int64_t shares = std::clamp<int64_t>((1 << 20) / size, 1, std::min<int64_t>(bands, 32));
  const Tensor sums = empty({shares, args.groups, geometry.taps(), geometry.filters});
  std::fill_n(sums.data<float>(), sums.numel(), 0.F);
  each_lowering(geometry, shares * args.groups, [&](Lowering& lowering, int64_t item) {
    const auto [share, group] = std::div(item, args.groups);
    for (int64_t i = bands * share / shares; i < bands * (share + 1) / shares; ++i) {
      lowering.add_weight_gradient(geometry.bands[group * bands + i], Floats::of(sums, item));
    }
  });
  const Tensor total = empty({args.groups * geometry.filters, geometry.taps()});
  const Tensor merged = shares > 1 ? empty({1, size}) : sums;
  if (shares > 1) simd().sum_rows(merged.data<float>(), sums.data<float>(), shares, size, size);
  for (int64_t group = 0; group < args.groups; ++group) {
    const Floats part{merged.data<float>() + group * size / args.groups, geometry.taps(),
                      geometry.filters, geometry.filters};
    widen(Floats::of(total).slice(group * geometry.filters, geometry.filters), part.transposed());
  }
  each_weight(args, false, [from = Floats::of(total)](float& weight, int64_t filter, int64_t tap) {
    weight = from.row(filter)[tap];
  });
}

void write_input_gradient(const ConvolutionArgs& args) {
  // With a stride of 1, it is itself a convolution: of the output's gradient with the mirrored
  // weight.
  if (args.window[0].stride == 1 && args.window[1].stride == 1) {
    ConvolutionArgs reverse = args;
    std::swap(reverse.parts[ConvolutionArgs::input], reverse.parts[ConvolutionArgs::output]);
    for (WindowAxis& axis : reverse.window) axis.padding = axis.span() - 1 - axis.padding;
    const ConvolutionGeometry geometry(reverse);
    write_output(geometry, weight_matrix(args, geometry, true));
    return;
  }
  const ConvolutionGeometry geometry(args);
  const Tensor weights = weight_matrix(args, geometry, false);
  const int64_t bands = std::ssize(geometry.bands) / args.groups;
  std::fill_n(geometry.input.data<float>(), geometry.input.numel(), 0.F);
  // Neighbouring bands add to the same pixels, so one thread takes all those of a group.
  each_lowering(geometry, args.groups, [&](Lowering& lowering, int64_t group) {
    for (const Band& band : std::span(geometry.bands).subspan(group * bands, bands)) {
      lowering.add_input_gradient(band, of_group(weights, geometry, band));
    }
  });
}

}  // namespace

void convolution(const ConvolutionArgs& args) {
  if (args.wanted == ConvolutionArgs::input) {
    write_input_gradient(args);
  } else if (args.wanted == ConvolutionArgs::weight) {
    write_weight_gradient(args);
  } else {
    const ConvolutionGeometry geometry(args);
    write_output(geometry, weight_matrix(args, geometry, false));
  }
}

}  // namespace troupe::cpu
