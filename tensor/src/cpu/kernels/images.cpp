// Batch normalization and max pooling, one channel or one plane at a time, so that the passes over
// it stay in the cache.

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
  const auto pool_row = [&](int64_t row) {
    const float* plane = images.data<float>() + row / stops_down * height * width;
    float* values = out.data<float>() + row * stops_across;
    int64_t* winners = pixels.data<int64_t>() + row * stops_across;
    const auto [top, bottom] = covered_at(window[0], row % stops_down, height);
    for (int64_t stop = 0; stop < stops_across; ++stop) {
      const auto [left, right] = covered_at(window[1], stop, width);
      int64_t winner = top * width + left;
      float best = plane[winner];
      for (int64_t i = top * width; i < bottom * width; i += width) {
        for (int64_t pixel = i + left; pixel < i + right; ++pixel) {
          // In arithmetic, since a branch on the pixels would be mispredicted half the time.
          const auto wins = static_cast<int64_t>(!(plane[pixel] <= best)) &
                            static_cast<int64_t>(!std::isnan(best));
          winner += wins * (pixel - winner);
          best = plane[winner];
        }
      }
      values[stop] = best;
      winners[stop] = winner;
    }
  };
  parallel_for(out.numel() / stops_across, 4 * width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) pool_row(row);
  });
}

}  // namespace troupe::cpu
