// The fused kernels that treat each row of a matrix on its own.

#include "cpu/backend.hpp"
#include "cpu/matrix.hpp"
#include "cpu/parallel.hpp"
#include "cpu/simd/simd.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::cpu {
namespace {

using Floats = Matrix<float>;

void each_row(const Floats& x, const auto& visit) {
  parallel_for(x.rows, x.columns, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) visit(i);
  });
}

NormRow norm_row(const NormArgs& args) {
  return {.weight = args.weight.data<float>(), .width = args.x.size(1), .centred = args.centred};
}

}  // namespace

void norm(const NormArgs& args, const Tensor& bias, const Tensor& out) {
  const Floats x = Floats::of(args.x);
  const Floats y = Floats::of(out);
  const Floats statistics = Floats::of(args.statistics);
  const NormRow row = norm_row(args);
  const float* shift = bias.data<float>();
  each_row(x, [&](int64_t i) {
    simd().norm(row, x.row(i), shift, static_cast<float>(args.eps), y.row(i), statistics.row(i));
  });
}

// Fixed groups of rows each sum their own gradients for the weight and bias, so that the total
// does not depend on the threads.
void norm_backward(const NormArgs& args, const Tensor& grad, const Tensor& grad_x,
                   const Tensor& grad_affine) {
  constexpr int64_t group = 32;
  const Floats x = Floats::of(args.x);
  const Floats dy = Floats::of(grad);
  const Floats dx = Floats::of(grad_x);
  const Floats statistics = Floats::of(args.statistics);
  const NormRow row = norm_row(args);
  const Tensor partial = empty({1, (x.rows + group - 1) / group, 2 * x.columns});
  const Floats sums = Floats::of(partial);

  parallel_for(sums.rows, group * x.columns, [&](int64_t begin, int64_t end) {
    std::fill(sums.row(begin), sums.row(end), 0.F);
    for (int64_t i = begin * group; i < std::min(end * group, x.rows); ++i) {
      simd().norm_backward(row, x.row(i), statistics.row(i), dy.row(i), dx.row(i),
                           sums.row(i / group));
    }
  });
  reduce(Reduction::sum, grad_affine.view({1, -1}), partial);
}

void rotate_pairs(const RotationArgs& args, const Tensor& out) {
  const Shape& shape = args.x.shape();
  const Floats x{args.x.data<float>(), shape[0] * shape[1], shape[2] * shape[3],
                 shape[2] * shape[3]};
  const Floats cosines = Floats::of(args.cosines);
  const Floats sines = Floats::of(args.sines);
  auto* results = out.data<float>();
  each_row(x, [&](int64_t i) {
    const int64_t time = i % cosines.rows;
    simd().rotate_pairs(results + i * x.columns, x.row(i), shape[2], cosines.row(time),
                        sines.row(time), args.inverse ? -1 : 1, cosines.columns);
  });
}

void cross_entropy(const CrossEntropyArgs& args, const Tensor& losses) {
  const Floats logits = Floats::of(args.logits);
  const auto* targets = args.targets.data<int64_t>();
  const Floats normalizers = Floats::of(args.normalizers);
  auto* loss = losses.data<float>();
  each_row(logits, [&](int64_t i) {
    if (targets[i] == args.ignore_index) {
      loss[i] = normalizers(i, 0) = normalizers(i, 1) = 0;
    } else if (targets[i] >= 0 && targets[i] < logits.columns) {
      const auto [peak, log_mass] = simd().normalizer(logits.row(i), logits.columns);
      normalizers(i, 0) = peak;
      normalizers(i, 1) = log_mass;
      loss[i] = peak - logits(i, targets[i]) + log_mass;
    } else {
      throw ShapeError("cross_entropy: the target {} is outside [0, {})", targets[i],
                       logits.columns);
    }
  });
}

void cross_entropy_backward(const CrossEntropyArgs& args, const Tensor& grad,
                            const Tensor& grad_logits) {
  const Floats logits = Floats::of(args.logits);
  const Floats out = Floats::of(grad_logits);
  const auto* targets = args.targets.data<int64_t>();
  const Floats normalizers = Floats::of(args.normalizers);
  const auto* scale = grad.data<float>();
  each_row(logits, [&](int64_t i) {
    if (targets[i] == args.ignore_index) {
      std::fill_n(out.row(i), out.columns, 0.F);
    } else {
      simd().scaled_softmax(out.row(i), logits.row(i), {normalizers(i, 0), normalizers(i, 1)},
                            scale[i], out.columns);
      out(i, targets[i]) -= scale[i];
    }
  });
}

void adamw(const AdamWArgs& args) {
  const Floats parameter = Floats::of(args.parameter);
  const Floats grad = Floats::of(args.grad);
  const Floats mean = Floats::of(args.mean);
  const Floats mean_square = Floats::of(args.mean_square);
  const auto* scalars = args.scalars.data<float>();
  const int64_t* places = args.grad_rows.defined() ? args.grad_rows.data<int64_t>() : nullptr;
  each_row(parameter, [&](int64_t i) {
    simd().adamw(parameter.row(i), grad.row(places != nullptr ? places[i] : i), mean.row(i),
                 mean_square.row(i), scalars, parameter.columns);
  });
}

void sum_of_squares(const Tensor& x, const Tensor& out) {
  const Floats rows = Floats::of(x);
  auto* sums = out.data<double>();
  each_row(rows, [&](int64_t i) { sums[i] = simd().sum_of_squares(rows.row(i), rows.columns); });
}

}  // namespace troupe::cpu
