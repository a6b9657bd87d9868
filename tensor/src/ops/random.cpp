#include "troupe/tensor/random.hpp"

#include <atomic>
#include <bit>
#include <cmath>

#include <unistd.h>
#include <xxhash.h>

#include "core/layout.hpp"
#include "ops/map.hpp"
#include "ops/operand_types.hpp"
#include "ops/random_state.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/graph.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe {
namespace {

thread_local RandomState thread_random{.is_seeded = false};

// The keys of threads that have no seed come from these.
std::atomic<uint64_t> process_key = 0;
std::atomic<uint64_t> main_seed = 0;
std::atomic<uint64_t> threads_keyed = 0;

bool is_main_thread() { return ::gettid() == ::getpid(); }

/// The calling thread's state, which is given its key here if it has no seed and has not yet drawn.
RandomState& keyed_state() {
  RandomState& state = thread_random;
  if (!state.is_seeded && state.calls == 0 && state.branches == 0) {
    state.key = is_main_thread() ? process_key.load()
                                 : random_key({process_key, main_seed, ++threads_keyed});
  }
  return state;
}

Tensor number_pair(uint64_t first, uint64_t second, Device device) {
  return tensor({std::bit_cast<int64_t>(first), std::bit_cast<int64_t>(second)}).to(device);
}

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
  if (is_capturing()) {
    throw Error("cannot call manual_seed while capturing a graph; call it before the replay");
  }
  thread_random = {seed};
  if (!is_main_thread()) return;
  main_seed = seed;
  threads_keyed = 0;
}

void set_process_key(uint64_t key) {
  if (process_key.exchange(key) != key && !thread_random.is_seeded) {
    thread_random = {.is_seeded = false};
  }
}

uint64_t branch_key() {
  RandomState& state = keyed_state();
  return random_key({state.key, state.calls, ++state.branches});
}

UseRandomKey::UseRandomKey(RandomState state)
    : outer_(std::exchange(thread_random, std::move(state))) {}
UseRandomKey::~UseRandomKey() { thread_random = std::move(outer_); }

const RandomState& random_state() { return thread_random; }

Tensor key_tensor(const RandomState& state, Device device) {
  if (!state.tensor.defined()) return number_pair(state.key, 0, device);
  const Tensor key = state.tensor.to(device);
  return state.scale == 1 ? key : key * number_pair(1, state.scale, device);
}

RandomDraw next_draw(Device device) {
  return {key_tensor(keyed_state(), device), thread_random.calls++};
}

Tensor take_draws(uint64_t count, Device device) {
  const uint64_t first = keyed_state().calls;
  thread_random.calls += count;
  if (!thread_random.tensor.defined()) return number_pair(thread_random.key, first, device);
  return key_tensor(thread_random, device) + number_pair(0, first, device);
}

RandomState fork_draws() {
  constexpr uint64_t spread = 0x9E3779B97F4A7C15;  // Odd, and its multiples lie far apart.
  RandomState fork = keyed_state();
  fork.is_seeded = true;
  fork.calls = ++thread_random.calls * spread;
  fork.scale *= spread;
  return fork;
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

Tensor fine_uniform(const Shape& shape, Device device) {
  const Tensor coarse = rand(shape, {DType::f64, device});
  const Tensor fine = rand(shape, {DType::f64, device});
  return coarse + fine * 0x1p-24;
}

Tensor randint(int64_t low, int64_t high, const Shape& shape, Device device) {
  constexpr int64_t widest = int64_t{1} << 40;
  if (low >= high || static_cast<uint64_t>(high - low) > widest) {
    throw InputError("randint: [{}, {}) must hold from 1 to {} integers", low, high, widest);
  }
  return (fine_uniform(shape, device) * (high - low)).to(DType::i64) + low;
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
