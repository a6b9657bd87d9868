#include "troupe/tensor/random.hpp"

#include <bit>
#include <cmath>

#include <xxhash.h>

#include "layout.hpp"
#include "map.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe {
namespace {

thread_local uint64_t current_key = 0;
thread_local uint64_t calls = 0;

Tensor fill(std::string_view name, const Tensor& x, Distribution distribution) {
  expect_floating(name, x);
  if (autograd::is_recorded({x})) {
    throw Error("{}: the tensor requires a gradient; open a NoGrad scope", name);
  }
  begin_write(name, x);
  backend(x.device()).random(x, next_draw(x.device()), distribution);
  return x;
}

Tensor drop(const Tensor& x, const RandomDraw& draw, double p) {
  // f32 whatever `x` holds, so that one key drops the same elements in every type.
  const Tensor uniform = empty(x.shape(), {DType::f32, x.device()});
  backend(x.device()).random(uniform, draw, {});
  return map<formulas::Dropout>("dropout", x.detach(), uniform, p).to(x.dtype());
}

}  // namespace

uint64_t random_key(std::initializer_list<uint64_t> parts) {
  return XXH64(parts.begin(), parts.size() * sizeof(uint64_t), 0);
}

uint64_t random_key(uint64_t seed, std::string_view name) {
  return XXH64(name.data(), name.size(), seed);
}

void manual_seed(uint64_t seed) {
  current_key = seed;
  calls = 0;
}

UseRandomKey::UseRandomKey(uint64_t key) : outer_key_(current_key), outer_calls_(calls) {
  manual_seed(key);
}

UseRandomKey::~UseRandomKey() {
  current_key = outer_key_;
  calls = outer_calls_;
}

RandomDraw next_draw(Device device) {
  return {tensor({std::bit_cast<int64_t>(current_key)}).to(device), calls++};
}

Tensor rand(const Shape& shape, TensorOptions options) {
  Tensor x = fill("rand", empty(shape, options), {});
  // Rounding to 16 bits would turn the largest numbers into 1.
  if (options.dtype == DType::f16) return minimum(x, 1 - 0x1p-11);
  if (options.dtype == DType::bf16) return minimum(x, 1 - 0x1p-8);
  return x;
}

Tensor randn(const Shape& shape, TensorOptions options) {
  return fill("randn", empty(shape, options), {Distribution::Kind::normal});
}

Tensor randint(int64_t low, int64_t high, const Shape& shape, Device device) {
  constexpr int64_t widest = int64_t{1} << 40;
  if (low >= high || static_cast<uint64_t>(high - low) > widest) {
    throw InputError("randint: [{}, {}) must hold from 1 to {} integers", low, high, widest);
  }
  const Tensor coarse = rand(shape, {DType::f64, device});  // A draw has 24 bits; two have 48.
  const Tensor fine = rand(shape, {DType::f64, device});
  return ((coarse + fine * 0x1p-24) * (high - low)).to(DType::i64) + low;
}

void uniform_(const Tensor& x, double low, double high) {
  fill("uniform_", x, {Distribution::Kind::uniform, high - low, low});
}

void normal_(const Tensor& x, double mean, double deviation) {
  fill("normal_", x, {Distribution::Kind::normal, deviation, mean});
}

Tensor dropout(const Tensor& x, double p, bool training) {
  if (std::isnan(p) || p < 0 || p > 1) {
    throw InputError("dropout: {} is not between 0 and 1", p);
  }
  if (!training || p == 0) return x;
  expect_floating("dropout", x);
  // Backward draws the same numbers again, so no mask is kept.
  const RandomDraw draw = next_draw(x.device());
  return autograd::record("dropout", {x}, drop(x, draw, p),
                          [draw, p](const Tensor& grad, autograd::Needs) -> autograd::Gradients {
                            return {drop(grad, draw, p)};
                          });
}

}  // namespace troupe
