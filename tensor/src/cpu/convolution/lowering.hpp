#pragma once

// Convolution as matrix products, with the channels first as the tensors have them.
//
// The input is *lowered* along its width only: each of its rows becomes one line for each channel
// and each column of the window, shifted by that column. The lines that an output row needs then
// follow one another, and are a matrix as they lie:
//
//     output row y  =  weights [filters, (ky, channel, kx)]  x  lines [(y + ky, channel, kx), x]
//
// The images of a batch lie side by side along x, so that small images still fill the vectors.

#include <cstdint>
#include <vector>

#include "cpu/matrix.hpp"
#include "troupe/tensor/fused.hpp"

namespace troupe::cpu {

/// The part of the output that is computed from one lowering: some rows and columns of one group.
struct Band {
  int64_t group, first_row, rows, first_column, columns;
};

/// The sizes of a convolution, for one group, and its bands. They depend on the shapes alone.
struct ConvolutionGeometry {
  explicit ConvolutionGeometry(const ConvolutionArgs& args);

  int64_t lines_per_row() const { return channels * across.size; }
  int64_t taps() const { return down.size * lines_per_row(); }
  int64_t input_rows(int64_t output_rows) const {
    return (output_rows - 1) * down.stride + down.span();
  }
  int64_t band_cost() const { return band_rows * line_stride * taps() * (filters + 8) / 16; }

  Tensor input, output;
  WindowAxis down, across;
  int64_t channels, filters;
  int64_t line_stride = 0, band_rows = 0;
  std::vector<Band> bands;
};

/// One thread's memory, which holds a band's lowered input and one of its output rows. Weights are
/// [filters, taps], with the taps in the order of the lines.
class Lowering {
 public:
  explicit Lowering(const ConvolutionGeometry& geometry);

  void write_output(const Band& band, const Matrix<float>& weights);
  /// `sums` is [taps, filters].
  void add_weight_gradient(const Band& band, const Matrix<float>& sums);
  void add_input_gradient(const Band& band, const Matrix<float>& weights);

 private:
  /// `count` pixels of one image's row, which are columns of a band from `column` on.
  struct Run {
    int64_t offset, column, count;
  };

  /// The runs of `images` in which column x of the output meets pixel `x * step + shift`.
  std::vector<Run> runs_of(const Band& band, const Tensor& images, int64_t step,
                           int64_t shift) const;
  void find_runs(const Band& band);

  /// The first line of a lowered row.
  float* line(int64_t row) const;
  Matrix<float> output_row(int64_t columns) const;

  /// Calls `visit(pixels, places)` for the runs of one lowered row. Both have a row for each
  /// channel. Returns false if the row lies in the padding.
  bool each_input_run(const Band& band, int64_t row, const auto& visit) const;
  /// The same for row `y` of the band's output, and each filter.
  void each_output_run(const Band& band, int64_t y, const auto& visit) const;
  /// Calls `visit(first tap, lines)` for the lines under output row `y`. They are one matrix, or
  /// one for each row of a dilated window.
  void each_stack(int64_t y, int64_t columns, const auto& visit) const;

  void lower(const Band& band);
  Matrix<float> read_output_row(const Band& band, int64_t y) const;

  const ConvolutionGeometry* geometry_;
  Tensor memory_;
  float* lines_;
  std::vector<std::vector<Run>> input_runs_;  // For each column of the window.
  std::vector<Run> output_runs_;
};

}  // namespace troupe::cpu
