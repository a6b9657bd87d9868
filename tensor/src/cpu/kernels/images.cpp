// Batch normalization and max pooling, one channel or one plane at a time, so that the passes over
// it stay in the cache.

#include <bit>
#include <cmath>

#include "cpu/backend.hpp"
#include "cpu/matrix.hpp"
#include "cpu/parallel.hpp"
#include "cpu/simd/simd.hpp"

namespace troupe::cpu {
namespace {

/// Calls `visit(channel, planes)`, where `planes(t)` is that channel of `t`: [batch, positions].
void each_channel(const Tensor& x, const auto& visit) {
  const Shape& shape = x.shape();
  parallel_for(shape[1], shape[0] * shape[2], [&](int64_t begin, int64_t end) {
    for (int64_t channel = begin; channel < end; ++channel) {
      visit(channel, [&](const Tensor& t) {
        return Matrix<float>{t.data<float>() + channel * shape[2], shape[0], shape[2],
                             shape[1] * shape[2]};
      });
    }
  });
}

/// The sum of `term(row)` over the rows of `x`.
double over_planes(const Matrix<float>& x, const auto& term) {
  double sum = 0;
  for (int64_t i = 0; i < x.rows; ++i) sum += term(i);
  return sum;
}

/// The pixels [first, end) along one axis that the window covers at output position `stop`.
std::pair<int64_t, int64_t> covered_at(const WindowAxis& along, int64_t stop, int64_t length) {
  const int64_t first = stop * along.stride - along.padding;
  return {std::max<int64_t>(first, 0), std::min(first + along.size, length)};
}

/// An integer in the order of the floats, with NaN above all. Integers are compared without a
/// branch, which on pixels would be mispredicted half the time.
int32_t rank_of(float x) {
  const auto bits = std::bit_cast<int32_t>(x);
  const int32_t magnitude = bits & INT32_MAX;
  const int32_t sign = bits >> 31;
  return magnitude > 0x7F80'0000 ? INT32_MAX : (magnitude ^ sign) - sign;
}

int64_t first_largest(const float* plane, int64_t width, std::pair<int64_t, int64_t> rows,
                      std::pair<int64_t, int64_t> columns) {
  int64_t winner = 0;
  int32_t best = INT32_MIN;
  for (int64_t start = rows.first * width; start < rows.second * width; start += width) {
    for (int64_t pixel = start + columns.first; pixel < start + columns.second; ++pixel) {
      const int32_t rank = rank_of(plane[pixel]);
      winner += static_cast<int64_t>(rank > best) * (pixel - winner);
      best = std::max(best, rank);
    }
  }
  return winner;
}

}  // namespace

void batch_norm(const BatchNormArgs& args, const Tensor& shift, const Tensor& out) {
  const Simd& loops = simd();
  each_channel(args.x, [&](int64_t channel, const auto& planes) {
    const Matrix<float> x = planes(args.x);
    const Matrix<float> y = planes(out);
    const int64_t n = x.columns;
    const auto count = static_cast<double>(x.rows * n);
    const auto mean = static_cast<float>(
        over_planes(x, [&](int64_t i) { return loops.sum(x.row(i), n); }) / count);
    const double variance =
        over_planes(
            x, [&](int64_t i) { return loops.centred_dot(x.row(i), mean, x.row(i), mean, n); }) /
        count;
    args.mean.data<float>()[channel] = mean;
    args.variance.data<float>()[channel] = static_cast<float>(variance);

    const Blend blend{.centre = mean,
                      .x_scale = static_cast<float>(args.gain.data<float>()[channel] /
                                                    std::sqrt(variance + args.eps)),
                      .shift = shift.data<float>()[channel]};
    for (int64_t i = 0; i < x.rows; ++i) loops.blend(y.row(i), x.row(i), x.row(i), blend, n);
  });
}

void batch_norm_backward(const BatchNormArgs& args, const Tensor& grad, const Tensor& grad_x,
                         const Tensor& grad_affine) {
  const Simd& loops = simd();
  each_channel(args.x, [&](int64_t channel, const auto& planes) {
    const Matrix<float> x = planes(args.x);
    const Matrix<float> g = planes(grad);
    const int64_t n = x.columns;
    const auto count = static_cast<double>(x.rows * n);
    const float mean = args.mean.data<float>()[channel];
    const double inverse = 1 / std::sqrt(args.variance.data<float>()[channel] + args.eps);
    const double grad_shift = over_planes(x, [&](int64_t i) { return loops.sum(g.row(i), n); });
    const double grad_gain = inverse * over_planes(x, [&](int64_t i) {
                               return loops.centred_dot(g.row(i), 0, x.row(i), mean, n);
                             });
    grad_affine.data<float>()[channel] = static_cast<float>(grad_gain);
    grad_affine.data<float>()[args.x.size(1) + channel] = static_cast<float>(grad_shift);

    // Subtracts the parts of the gradient that would only shift the mean or the variance, which
    // normalization cancels.
    const double scale = args.gain.data<float>()[channel] * inverse;
    const Blend blend{.centre = mean,
                      .x_scale = static_cast<float>(-scale * grad_gain * inverse / count),
                      .y_scale = static_cast<float>(scale),
                      .shift = static_cast<float>(-scale * grad_shift / count)};
    const Matrix<float> dx = planes(grad_x);
    for (int64_t i = 0; i < x.rows; ++i) loops.blend(dx.row(i), x.row(i), g.row(i), blend, n);
  });
}

void max_pool(const Tensor& images, const Window& window, const Tensor& out, const Tensor& pixels) {
  const int64_t height = images.size(2);
  const int64_t width = images.size(3);
  const int64_t stops_down = out.size(2);
  const int64_t stops_across = out.size(3);
  std::vector<std::pair<int64_t, int64_t>> columns(stops_across);
  for (int64_t stop = 0; auto& covered : columns) covered = covered_at(window[1], stop++, width);
  parallel_for(out.numel() / stops_across, 4 * width, [&](int64_t begin, int64_t end) {
    const float* planes = images.data<float>();
    float* value = out.data<float>() + begin * stops_across;
    int64_t* pixel = pixels.data<int64_t>() + begin * stops_across;
    for (int64_t row = begin; row < end; ++row) {
      const float* plane = planes + row / stops_down * height * width;
      const auto rows = covered_at(window[0], row % stops_down, height);
      for (const auto& covered : columns) {
        *pixel = first_largest(plane, width, rows, covered);
        *value++ = plane[*pixel++];
      }
    }
  });
}

}  // namespace troupe::cpu
