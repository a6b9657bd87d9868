// Highway compiles this file once per instruction set, and `simd` picks one when the program runs.

#include "cpu/simd/simd.hpp"

#include "cpu/simd/targets.hpp"
#include "troupe/tensor/philox.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/simd/simd.cpp"
// clang-format off
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace troupe::cpu::HWY_NAMESPACE {
namespace {

// clang-format off
#include "cpu/simd/lanes.inc"
#include "cpu/simd/functions.inc"
// clang-format on

using formulas::Domain, formulas::Formula, formulas::List, formulas::Unused;
#include "troupe/tensor/formulas.inc"

template <class F, int Part, int... I>
struct Loop {
  static constexpr bool exists = !std::is_void_v<decltype(evaluate<F, Part, Lanes>(Lanes(I)...))>;

  HWY_FLATTEN static void run(void* out, const void* const* inputs, int64_t n) {
    const std::array in{static_cast<const float*>(inputs[I])...};
    each(n, [&](auto at) HWY_ATTR {
      at.store(static_cast<float*>(out), evaluate<F, Part, Lanes>(at.load(in[I])...));
    });
  }
};

// -- Sums and products ---------------------------------------------------------------------------

constexpr int64_t stretch = 2048;  // Elements that add in f32 before their sum joins one in f64.

HWY_FLATTEN double sum(const float* x, int64_t n) {
  double result = 0;
  for (int64_t i = 0; i < n; i += stretch) {
    result += sum_of(std::min(stretch, n - i), [&](auto at) HWY_ATTR { return at.load(x + i); });
  }
  return result;
}

HWY_FLATTEN float dot(const float* a, const float* b, int64_t n) {
  return sum_of(n, [&](auto at) HWY_ATTR { return at.load(a) * at.load(b); });
}

double sum_of_squares(const float* x, int64_t n) {
  double result = 0;
  for (int64_t i = 0; i < n; i += stretch) result += dot(x + i, x + i, std::min(stretch, n - i));
  return result;
}

HWY_FLATTEN double centred_dot(const float* a, float a_centre, const float* b, float b_centre,
                               int64_t n) {
  double result = 0;
  for (int64_t i = 0; i < n; i += stretch) {
    result += sum_of(std::min(stretch, n - i), [&](auto at) HWY_ATTR {
      return (at.load(a + i) - a_centre) * (at.load(b + i) - b_centre);
    });
  }
  return result;
}

HWY_FLATTEN void sum_rows(float* out, const float* x, int64_t rows, int64_t stride, int64_t n) {
  std::copy_n(x, n, out);
  for (int64_t row = 1; row < rows; ++row) {
    each(n, [&](auto at) HWY_ATTR { at.store(out, at.load(out) + at.load(x + row * stride)); });
  }
}

HWY_FLATTEN void multiply(float* x, const float* factors, int64_t n) {
  each(n, [&](auto at) HWY_ATTR { at.store(x, at.load(x) * at.load(factors)); });
}

HWY_FLATTEN void add_product(float* sums, const float* a, const float* b, int64_t n) {
  each(n, [&](auto at) HWY_ATTR { at.store(sums, at.load(sums) + at.load(a) * at.load(b)); });
}

HWY_FLATTEN void rescale(float* x, float scale, float shift, int64_t n) {
  each(n, [&](auto at) HWY_ATTR { at.store(x, scale * at.load(x) + shift); });
}

HWY_FLATTEN void blend(float* out, const float* x, const float* y, Blend how, int64_t n) {
  each(n, [&](auto at) HWY_ATTR {
    at.store(out, how.x_scale * (at.load(x) - how.centre) + how.y_scale * at.load(y) + how.shift);
  });
}

HWY_FLATTEN void rotate_pairs(float* out, const float* x, int64_t heads, const float* cosines,
                              const float* sines, float direction, int64_t n) {
  for (int64_t head = 0; head < heads; ++head, x += 2 * n, out += 2 * n) {
    each(n, [&](auto at) HWY_ATTR {
      const Lanes a = at.load(x);
      const Lanes b = at.load(x + n);
      const Lanes sine = direction * at.load(sines);
      at.store(out, a * at.load(cosines) - b * sine);
      at.store(out + n, b * at.load(cosines) + a * sine);
    });
  }
}

HWY_FLATTEN void to_bf16(BFloat16* out, const float* x, int64_t n) {
  const hn::Rebind<uint16_t, decltype(tag)> halves;
  int64_t i = 0;
  for (; i + width <= n; i += width) {
    const auto upper =
        hn::And(hn::ShiftRight<16>(bits_of(round_to_bf16(Whole{i}.load(x)))), integers(0xFFFF));
    hn::StoreU(hn::DemoteTo(halves, upper), halves, &out[i].bits);
  }
  for (; i < n; ++i) out[i] = BFloat16(x[i]);
}

// -- Random numbers ------------------------------------------------------------------------------

HWY_FLATTEN void uniform(float* out, RandomSequence sequence, int64_t first, int64_t n) {
  constexpr int64_t blocks = 16;  // A fixed count, which the compiler turns into vector code.
  while (n > 0) {
    std::array<float, 4 * blocks> numbers;
    for (int64_t i = 0; i < blocks; ++i) {
      const auto words = philox(sequence.key, sequence.call, first / 4 + i);
      for (int word = 0; word < 4; ++word) numbers[4 * i + word] = to_uniform(words[word]);
    }
    const int64_t count = std::min(n, 4 * blocks - first % 4);
    out = std::copy_n(numbers.begin() + first % 4, count, out);
    first += count;
    n -= count;
  }
}

HWY_FLATTEN void normal(float* out, RandomSequence sequence, int64_t first, int64_t n) {
  constexpr int64_t batch = 64;
  for (int64_t done = 0; done < n; done += batch) {
    std::array<float, 2 * batch> pairs;
    uniform(pairs.data(), sequence, 2 * (first + done), 2 * batch);
    each(std::min(batch, n - done), [&](auto at) HWY_ATTR {
      Lanes u = 0;
      Lanes v = 0;
      hn::LoadInterleaved2(tag, &pairs[2 * at.first], u.v, v.v);
      at.store(out + done, BoxMuller::value(u, v));
    });
  }
}

HWY_FLATTEN void to_dropout_mask(float* x, float p, int64_t n) {
  each(n, [&](auto at) HWY_ATTR { at.store(x, Dropout::value<Lanes>(1, at.load(x), p)); });
}

// -- Softmax -------------------------------------------------------------------------------------

HWY_FLATTEN float peak(const float* x, int64_t n) {
  Lanes best = -infinity;
  each(n, [&](auto at) HWY_ATTR { best = larger(best, at.inside(at.load(x), -infinity)); });
  return largest(best);
}

HWY_FLATTEN Normalizer normalizer(const float* x, int64_t n) {
  const float shift = peak(x, n);
  const float mass = sum_of(n, [&](auto at) HWY_ATTR { return exp(at.load(x) - shift); });
  return {shift, hn::GetLane(log(Lanes(mass)).v)};
}

/// The sum of `term(row)` over `rows` rows, in short stretches so that the error stays small.
template <class Term>
HWY_INLINE Lanes sum_down(int64_t rows, const Term& term) {
  Lanes total = 0;
  for (int64_t first = 0; first < rows; first += 64) {
    Lanes sum = 0;
    for (int64_t i = first; i < std::min(first + 64, rows); ++i) sum = sum + term(i);
    total = total + sum;
  }
  return total;
}

HWY_FLATTEN void softmax_columns(const Matrix<float>& scores, float* peaks, float* log_masses) {
  const Matrix<float> x = scores;  // A copy, which the stores below cannot alias.
  for (Whole at{0}; at.first < x.columns; at.first += width) {
    Lanes shift = -infinity;
    for (int64_t i = 0; i < x.rows; ++i) shift = larger(shift, at.load(x.row(i)));
    const Lanes mass = sum_down(x.rows, [&](int64_t i) HWY_ATTR {
      const Lanes weight = exp(at.load(x.row(i)) - shift);
      at.store(x.row(i), weight);
      return weight;
    });
    const Lanes share = 1 / mass;
    for (int64_t i = 0; i < x.rows; ++i) at.store(x.row(i), at.load(x.row(i)) * share);
    at.store(peaks, shift);
    at.store(log_masses, log(mass));
  }
}

// The weighted mean is computed from the very gradients that it is then subtracted from, so a lone
// weight of 1 gives a gradient of exactly 0.
HWY_FLATTEN void softmax_columns_backward(const Matrix<float>& scores, float* grad,
                                          const float* peaks, const float* log_masses) {
  const Matrix<float> x = scores;
  const Matrix<float> g{grad, x.rows, x.columns, x.columns};
  for (Whole at{0}; at.first < x.columns; at.first += width) {
    const Lanes shift = at.load(peaks);
    const Lanes log_mass = at.load(log_masses);
    const Lanes mean = sum_down(x.rows, [&](int64_t i) HWY_ATTR {
      const Lanes weight = exp(at.load(x.row(i)) - shift - log_mass);
      at.store(x.row(i), weight);
      return weight * at.load(g.row(i));
    });
    for (int64_t i = 0; i < x.rows; ++i) {
      at.store(g.row(i), at.load(x.row(i)) * (at.load(g.row(i)) - mean));
    }
  }
}

HWY_FLATTEN void scaled_softmax(float* out, const float* x, Normalizer by, float scale, int64_t n) {
  each(n,
       [&](auto at) HWY_ATTR { at.store(out, scale * exp(at.load(x) - by.peak - by.log_mass)); });
}

// -- Norms and AdamW -----------------------------------------------------------------------------

HWY_FLATTEN void norm(NormRow row, const float* x, const float* bias, float eps, float* out,
                      float* statistics) {
  const auto count = static_cast<float>(row.width);
  const float mean = row.centred ? static_cast<float>(sum(x, row.width) / count) : 0;
  const float squares =
      sum_of(row.width, [&](auto at) HWY_ATTR { return Square::value(at.load(x) - mean); });
  const float scale = 1 / std::sqrt(squares / count + eps);
  each(row.width, [&](auto at) HWY_ATTR {
    at.store(out, (at.load(x) - mean) * scale * at.load(row.weight) + at.load(bias));
  });
  statistics[0] = mean;
  statistics[1] = scale;
}

// With z the normalized x, and g its gradient: grad_x = scale * (g - mean(g) - z * mean(g z)).
HWY_FLATTEN void norm_backward(NormRow row, const float* x, const float* statistics,
                               const float* grad, float* grad_x, float* grad_affine) {
  const auto count = static_cast<float>(row.width);
  const Lanes mean = statistics[0];
  const Lanes scale = statistics[1];
  const auto z = [&](auto at) HWY_ATTR { return (at.load(x) - mean) * scale; };
  const auto g = [&](auto at) HWY_ATTR { return at.load(grad) * at.load(row.weight); };
  const float mean_g = row.centred ? sum_of(row.width, g) / count : 0;
  const float mean_gz = sum_of(row.width, [&](auto at) HWY_ATTR { return g(at) * z(at); }) / count;
  float* grad_bias = grad_affine + row.width;
  each(row.width, [&](auto at) HWY_ATTR {
    const Lanes normalized = z(at);
    const Lanes incoming = at.load(grad);
    at.store(grad_x, scale * (g(at) - mean_g - normalized * mean_gz));
    at.store(grad_affine, at.load(grad_affine) + incoming * normalized);
    at.store(grad_bias, at.load(grad_bias) + incoming);
  });
}

HWY_FLATTEN void adamw(float* parameter, const float* grad, float* mean, float* mean_square,
                       const float* scalars, int64_t n) {
  using enum AdamWArgs::Scalar;
  std::array<float, eps + 1> s;  // A copy, which the stores below cannot alias.
  std::copy_n(scalars, s.size(), s.begin());
  each(n, [&](auto at) HWY_ATTR {
    const Lanes g = s[grad_scale] * at.load(grad);
    const Lanes m = at.load(mean) + s[rate1] * (g - at.load(mean));
    const Lanes v = at.load(mean_square) + s[rate2] * (g * g - at.load(mean_square));
    at.store(mean, m);
    at.store(mean_square, v);
    at.store(parameter,
             s[decay] * at.load(parameter) - s[step_size] * m / (sqrt(v) * s[correction] + s[eps]));
  });
}

// -- Recurrent states ----------------------------------------------------------------------------

template <size_t Writes, size_t Reads>
HWY_FLATTEN void step_state(const Matrix<float>& strip, float decay,
                            const std::array<StateWrite, Writes>& writes,
                            const std::array<StateRead, Reads>& reads) {
  static_assert(strip_vectors * width <= widest_strip);
  std::array<std::array<Lanes, strip_vectors>, Writes> written{};
  std::array<std::array<Lanes, strip_vectors>, Reads> sums{};
  for (int64_t v = 0; v < strip_vectors; ++v) {
    for (size_t w = 0; w < Writes; ++w) written[w][v] = Whole{v * width}.load(writes[w].row);
  }
  for (int64_t i = 0; i < strip.rows; ++i) {
    float* row = strip.row(i);
    std::array<Lanes, Writes> column{};
    std::array<Lanes, Reads> weights{};
    for (size_t w = 0; w < Writes; ++w) column[w] = hn::Set(tag, writes[w].column[i]);
    for (size_t r = 0; r < Reads; ++r) weights[r] = hn::Set(tag, reads[r].weights[i]);
#pragma GCC unroll 4
    for (int64_t v = 0; v < strip_vectors; ++v) {
      const Whole at{v * width};
      Lanes x = decay * at.load(row);
      for (size_t w = 0; w < Writes; ++w) x = fused(column[w], written[w][v], x);
      at.store(row, x);
      for (size_t r = 0; r < Reads; ++r) sums[r][v] = fused(weights[r], x, sums[r][v]);
    }
  }
  for (int64_t v = 0; v < strip_vectors; ++v) {
    for (size_t r = 0; r < Reads; ++r) Whole{v * width}.store(reads[r].sums, sums[r][v]);
  }
}

const Simd* loops() {
  static const Simd instance{
      .width = width,
      .map = MapLoops::of<Loop>(All{}),
      .sum = sum,
      .sum_of_squares = sum_of_squares,
      .centred_dot = centred_dot,
      .sum_rows = sum_rows,
      .multiply = multiply,
      .add_product = add_product,
      .rescale = rescale,
      .blend = blend,
      .rotate_pairs = rotate_pairs,
      .to_bf16 = to_bf16,
      .uniform = uniform,
      .normal = normal,
      .to_dropout_mask = to_dropout_mask,
      .normalizer = normalizer,
      .softmax_columns = softmax_columns,
      .softmax_columns_backward = softmax_columns_backward,
      .scaled_softmax = scaled_softmax,
      .norm = norm,
      .norm_backward = norm_backward,
      .write_and_read_twice = step_state<1, 2>,
      .write_twice_and_read = step_state<2, 1>,
      .adamw = adamw,
  };
  return &instance;
}

}  // namespace
}  // namespace troupe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe::cpu {

HWY_EXPORT(loops);

const Simd& simd() { return *HWY_DYNAMIC_DISPATCH(loops)(); }

}  // namespace troupe::cpu
#endif
