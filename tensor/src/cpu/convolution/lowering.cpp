#include "cpu/convolution/lowering.hpp"

#include <algorithm>
#include <cstring>

#include "cpu/blocking.hpp"
#include "cpu/gemm/gemm.hpp"
#include "cpu/simd/simd.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::cpu {
namespace {

using Floats = Matrix<float>;

/// Copies `Piece` columns at a time. The last piece may overlap the one before.
template <int64_t Piece>
void copy_in_pieces(const Floats to, const Floats from) {
  for (int64_t next = 0; next < to.columns; next += Piece) {
    const int64_t j = std::min(next, to.columns - Piece);
#pragma GCC unroll 4
    for (int64_t i = 0; i < to.rows; ++i)
      std::memcpy(to.row(i) + j, &from(i, j), Piece * sizeof(float));
  }
}

/// `to` has contiguous rows, which are too short to repay a call of memcpy.
void copy_pixels(const Floats& to, const Floats& from) {
  if (from.column_stride != 1 || to.columns < 4) {
    copy_in_pieces<1>(to, from);
  } else if (to.columns < 8) {
    copy_in_pieces<4>(to, from);
  } else if (to.columns < 16) {
    copy_in_pieces<8>(to, from);
  } else {
    copy_in_pieces<16>(to, from);
  }
}

}  // namespace

ConvolutionGeometry::ConvolutionGeometry(const ConvolutionArgs& args)
    : input(args.parts[ConvolutionArgs::input]),
      output(args.parts[ConvolutionArgs::output]),
      down(args.window[0]),
      across(args.window[1]),
      channels(input.size(1) / args.groups),
      filters(output.size(1) / args.groups) {
  constexpr int64_t lowered_elements = 64 << 10;
  const int64_t all_columns = output.size(0) * output.size(3);
  const int64_t columns = even_piece(all_columns, compact_columns, cache_line_floats);
  line_stride = spread_stride(columns);
  const int64_t fitting = lowered_elements / (lines_per_row() * line_stride * down.stride);
  band_rows = even_piece(output.size(2), std::max<int64_t>(fitting, 8), 1);
  bands.reserve(args.groups * pieces(all_columns, columns) * pieces(output.size(2), band_rows));
  for (int64_t group = 0; group < args.groups; ++group) {
    for (int64_t x = 0; x < all_columns; x += columns) {
      for (int64_t y = 0; y < output.size(2); y += band_rows) {
        bands.push_back({group, y, std::min(band_rows, output.size(2) - y), x,
                         std::min(columns, all_columns - x)});
      }
    }
  }
}

Lowering::Lowering(const ConvolutionGeometry& geometry)
    : geometry_(&geometry),
      memory_(empty(
          {geometry.input_rows(geometry.band_rows) * geometry.lines_per_row() + geometry.filters,
           geometry.line_stride})),
      lines_(memory_.data<float>()) {}

std::vector<Lowering::Run> Lowering::runs_of(const Band& band, const Tensor& images, int64_t step,
                                             int64_t shift) const {
  const int64_t width = geometry_->output.size(3);
  const int64_t lowest = shift < 0 ? pieces(-shift, step) : 0;
  const int64_t end = std::min(width, pieces(std::max<int64_t>(images.size(3) - shift, 0), step));
  const int64_t image_size = images.numel() / images.size(0);
  std::vector<Run> runs;
  for (int64_t image = band.first_column / width; image * width < band.first_column + band.columns;
       ++image) {
    const int64_t column = image * width - band.first_column;  // Of the image's first pixel.
    const int64_t first = std::max(lowest, -column);
    const int64_t count = std::min(end, band.columns - column) - first;
    if (count > 0)
      runs.push_back({image * image_size + first * step + shift, column + first, count});
  }
  return runs;
}

void Lowering::find_runs(const Band& band) {
  output_runs_ = runs_of(band, geometry_->output, 1, 0);
  input_runs_.resize(geometry_->across.size);
  for (int64_t kx = 0; kx < geometry_->across.size; ++kx) {
    input_runs_[kx] = runs_of(band, geometry_->input, geometry_->across.stride,
                              kx * geometry_->across.dilation - geometry_->across.padding);
  }
}

float* Lowering::line(int64_t row) const {
  return lines_ + row * geometry_->lines_per_row() * geometry_->line_stride;
}
Floats Lowering::output_row(int64_t columns) const {
  return {line(geometry_->input_rows(geometry_->band_rows)), geometry_->filters, columns,
          geometry_->line_stride};
}

bool Lowering::each_input_run(const Band& band, int64_t row, const auto& visit) const {
  const ConvolutionGeometry& g = *geometry_;
  const int64_t y = band.first_row * g.down.stride - g.down.padding + row;
  const Shape& shape = g.input.shape();
  if (y < 0 || y >= shape[2]) return false;
  const int64_t plane = shape[2] * shape[3];
  float* pixels = g.input.data<float>() + band.group * g.channels * plane + y * shape[3];
  for (float* place = line(row); const std::vector<Run>& runs : input_runs_) {
    for (const Run& run : runs) {
      visit(Floats{pixels + run.offset, g.channels, run.count, plane, g.across.stride},
            Floats{place + run.column, g.channels, run.count, g.across.size * g.line_stride});
    }
    place += g.line_stride;
  }
  return true;
}

void Lowering::each_output_run(const Band& band, int64_t y, const auto& visit) const {
  const ConvolutionGeometry& g = *geometry_;
  const Shape& shape = g.output.shape();
  const int64_t plane = shape[2] * shape[3];
  float* pixels =
      g.output.data<float>() + band.group * g.filters * plane + (band.first_row + y) * shape[3];
  for (const Run& run : output_runs_) {
    visit(Floats{pixels + run.offset, g.filters, run.count, plane},
          output_row(band.columns).part(0, run.column, g.filters, run.count));
  }
}

void Lowering::each_stack(int64_t y, int64_t columns, const auto& visit) const {
  const int64_t together = geometry_->down.dilation == 1 ? geometry_->down.size : 1;
  for (int64_t ky = 0; ky < geometry_->down.size; ky += together) {
    visit(ky * geometry_->lines_per_row(),
          Floats{line(y * geometry_->down.stride + ky * geometry_->down.dilation),
                 together * geometry_->lines_per_row(), columns, geometry_->line_stride});
  }
}

void Lowering::lower(const Band& band) {
  find_runs(band);
  const ConvolutionGeometry& g = *geometry_;
  const int64_t end = round_up(band.columns, simd().width);
  float zero = 0;
  for (int64_t row = 0; row < g.input_rows(band.rows); ++row) {
    if (!each_input_run(band, row, [](const Floats& pixels, const Floats& places) {
          copy_pixels(places, pixels);
        })) {
      std::fill(line(row), line(row + 1), 0.F);
      continue;
    }
    // Between the runs lies padding.
    for (float* place = line(row); const std::vector<Run>& runs : input_runs_) {
      const auto clear = [&](int64_t first, int64_t stop) {
        copy_pixels({place + first, g.channels, stop - first, g.across.size * g.line_stride},
                    {&zero, 0, 0, 0, 0});
      };
      int64_t done = 0;
      for (const Run& run : runs) clear(std::exchange(done, run.column + run.count), run.column);
      clear(done, end);
      place += g.line_stride;
    }
  }
}

Floats Lowering::read_output_row(const Band& band, int64_t y) const {
  each_output_run(band, y,
                  [](const Floats& pixels, const Floats& places) { copy_pixels(places, pixels); });
  return output_row(band.columns);
}

void Lowering::write_output(const Band& band, const Floats& weights) {
  lower(band);
  // The spare columns hold zeros, and let the product read whole vectors in place.
  const int64_t columns = round_up(band.columns, simd().width);
  for (int64_t y = 0; y < band.rows; ++y) {
    Result result{output_row(columns)};
    each_stack(y, columns, [&](int64_t tap, const Floats& lines) {
      gemm(result, weights.part(0, tap, geometry_->filters, lines.rows), lines);
      result = result.continued();
    });
    each_output_run(band, y, copy_pixels);
  }
}

void Lowering::add_weight_gradient(const Band& band, const Floats& sums) {
  lower(band);
  for (int64_t y = 0; y < band.rows; ++y) {
    const Floats grad = read_output_row(band, y);
    each_stack(y, band.columns, [&](int64_t tap, const Floats& lines) {
      const Floats part = sums.slice(tap, lines.rows);
      gemm({part, part}, lines, grad.transposed());
    });
  }
}

void Lowering::add_input_gradient(const Band& band, const Floats& weights) {
  find_runs(band);
  std::fill(memory_.data<float>(), output_row(0).data, 0.F);
  for (int64_t y = 0; y < band.rows; ++y) {
    const Floats grad = read_output_row(band, y);
    each_stack(y, band.columns, [&](int64_t tap, const Floats& lines) {
      gemm({lines, lines}, weights.part(0, tap, geometry_->filters, lines.rows).transposed(), grad);
    });
  }
  for (int64_t row = 0; row < geometry_->input_rows(band.rows); ++row) {
    each_input_run(band, row, [](const Floats& pixels, const Floats& places) {
      for (int64_t i = 0; i < pixels.rows; ++i) {
        for (int64_t j = 0; j < pixels.columns; ++j) pixels(i, j) += places.row(i)[j];
      }
    });
  }
}

}  // namespace troupe::cpu
