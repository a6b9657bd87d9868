// Micro-benchmarks of the kernels that a training step spends its time in, on one thread and at the
// sizes of one microbatch. `fma_limit` is the most that a core can do.

#include <array>
#include <vector>

#include <benchmark/benchmark.h>

#include "troupe/tensor/graph.hpp"
#include "troupe/tensor/nn.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/optim.hpp"

namespace troupe::bench {
namespace {

using benchmark::Counter;
using benchmark::State;

void report_flops(State& state, int64_t per_iteration) {
  state.counters["flops"] =
      Counter(static_cast<double>(per_iteration), Counter::kIsIterationInvariantRate);
}

// -- The limit -----------------------------------------------------------------------------------

/// Enough independent chains to hide the latency, and few enough for 16 registers.
template <class Vector>
[[gnu::always_inline]] inline void multiply_and_add(State& state) {
  constexpr int chains = 12;
  constexpr int64_t rounds = 10'000;
  // Not `DoNotOptimize`, which under GCC may leave garbage in a float.
  const volatile float half = 0.5F;
  const Vector factor = Vector{} + half;
  for ([[maybe_unused]] auto _ : state) {
    std::array<Vector, chains> sums{};
#pragma GCC unroll 12
    for (int i = 0; i < chains; ++i) sums[i] = factor * static_cast<float>(i);
    for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
      for (int i = 0; i < chains; ++i) sums[i] = sums[i] * factor + factor;
    }
    Vector total{};
#pragma GCC unroll 12
    for (int i = 0; i < chains; ++i) total += sums[i];
    float kept = 0;
    for (size_t lane = 0; lane < sizeof(Vector) / sizeof(float); ++lane) kept += total[lane];
    [[maybe_unused]] const volatile float result = kept;
  }
  report_flops(state, 2 * rounds * chains * sizeof(Vector) / sizeof(float));
}

using Floats4 = float __attribute__((vector_size(16)));

#ifdef __x86_64__
using Floats8 = float __attribute__((vector_size(32)));
using Floats16 = float __attribute__((vector_size(64)));

[[gnu::target("avx2,fma")]] void fma_avx2(State& state) { multiply_and_add<Floats8>(state); }
[[gnu::target("avx512f")]] void fma_avx512(State& state) { multiply_and_add<Floats16>(state); }
#endif

void fma_limit(State& state) {
  void (*widest)(State&) = multiply_and_add<Floats4>;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) widest = fma_avx2;
  if (__builtin_cpu_supports("avx512f")) widest = fma_avx512;
#endif
  widest(state);
}

// -- Matrix products -----------------------------------------------------------------------------

enum class Pass : uint8_t { forward, input_gradient, weight_gradient };

/// Rows, inputs and outputs. As in a model, there are too many weights for any cache.
void projection(State& state, Pass pass) {
  const int64_t rows = state.range(0);
  const int64_t in = state.range(1);
  const int64_t out = state.range(2);
  const Tensor x = randn({rows, in}).requires_grad_(pass == Pass::input_gradient);
  const Tensor grad = randn({rows, out});
  Tensors weights;
  Tensors results;
  for (int64_t elements = 0; elements < 32 << 20; elements += in * out) {
    // A module lays its weight out as training does. This one's is [in, out].
    weights.push_back(
        nn::Linear(out, in, false).weight.requires_grad_(pass == Pass::weight_gradient));
    if (pass == Pass::forward) continue;
    results.push_back(affine(x, weights.back()));
    results.back().backward(grad, true);
  }
  size_t turn = 0;
  for ([[maybe_unused]] auto _ : state) {
    turn = (turn + 1) % weights.size();
    if (pass == Pass::forward) {
      affine(x, weights[turn]);
    } else {
      const autograd::LeafSink drop = [](const Tensor&, const autograd::Gradient&) {};
      autograd::backward({autograd::gradient_edge(results[turn])}, {grad},
                         {true, pass == Pass::input_gradient ? drop : autograd::accumulate_grad});
    }
  }
  report_flops(state, 2 * rows * in * out);
}

void projection_sizes(benchmark::internal::Benchmark* sizes) {
  sizes->Args({256, 384, 1536})->Args({256, 1536, 384})->Args({128, 768, 3072});
  sizes->Args({128, 3072, 768})->Args({128, 50257, 768});
}

// -- The rest, forward and backward --------------------------------------------------------------

void both_ways(State& state, const Shape& shape, const auto& function) {
  const Tensor x = randn(shape).requires_grad_();
  const Tensor grad = randn(function(x).shape());
  for ([[maybe_unused]] auto _ : state) {
    autograd::backward({autograd::gradient_edge(function(x))}, {grad},
                       {.sink = [](const Tensor&, const autograd::Gradient&) {}});
  }
  state.SetItemsProcessed(state.iterations() * x.numel());
}

void causal_attention(State& state) {
  release_cached_memory();
  const int64_t time = state.range(0);
  const Tensor key = randn({1, 6, time, 64}).requires_grad_();
  const Tensor value = randn(key.shape()).requires_grad_();
  both_ways(state, key.shape(),
            [&](const Tensor& x) { return attention(x, key, value, {.causal = true}); });
  report_flops(state, 6 * time * key.numel());
  // All that it ever held, since freed memory stays in the pool.
  state.counters["bytes"] = static_cast<double>(memory_stats().in_use + memory_stats().cached);
}

void gelu_activation(State& state) { both_ways(state, {256, 1536}, gelu_tanh); }

void layer_normalization(State& state) {
  nn::LayerNorm norm(384);
  both_ways(state, {256, 384}, [&](const Tensor& x) { return norm(x); });
}

void softmax_loss(State& state) {
  const Tensor targets = randint(0, 50257, {128});
  both_ways(state, {128, 50257}, [&](const Tensor& x) { return cross_entropy(x, targets); });
}

void batch_normalization(State& state) {
  both_ways(state, {8, 16, 28, 28}, [](const Tensor& x) { return batch_norm(x, {}, {}); });
}

void max_pooling(State& state) {
  both_ways(state, {8, 16, 28, 28}, [](const Tensor& x) { return max_pool2d(x, 2); });
}

void convolution(State& state) {
  nn::Conv2d layer(16, 16, 3, ConvOptions{.padding = 1}, false);
  both_ways(state, {8, 16, 28, 28}, [&](const Tensor& x) { return layer(x); });
}

void norm_and_adamw(State& state) {
  const Tensor weight = randn({16384, 768});
  weight.set_grad(randn(weight.shape()));
  optim::Optimizer optimizer({weight}, optim::AdamW{});
  optimizer.step();
  for ([[maybe_unused]] auto _ : state) {
    optim::sum_of_squares(weight.grad());
    optimizer.step();
  }
  state.SetBytesProcessed(state.iterations() * 8 * weight.bytes());
}

/// A compiled forward and backward pass of eight layers, and then the optimizer's step.
void replayed_step(State& state) {
  const int64_t width = state.range(0);
  nn::Sequential model;
  for (int i = 0; i < 8; ++i) model.add<nn::Linear>(width, width);
  optim::Optimizer optimizer(model.parameters(), optim::AdamW{.lr = 0});
  const TensorFunction pass = compile([&](const Tensors& in) -> Tensors {
    mean(square(model(in[0]))).backward();
    return {};
  });
  const Tensor x = randn({32, width});
  for ([[maybe_unused]] auto _ : state) {
    optimizer.zero_grad();
    pass({x});
    optimizer.step();
  }
}

/// So small that the checks before a replay count.
void replayed_forward(State& state) {
  nn::Sequential model;
  for (int i = 0; i < 8; ++i) model.add<nn::Linear>(8, 8);
  const TensorFunction pass = compile([&](const Tensors& in) -> Tensors { return {model(in[0])}; });
  const Tensor x = randn({1, 8});
  const NoGrad no_grad;
  for ([[maybe_unused]] auto _ : state) pass({x});
}

BENCHMARK(fma_limit);
BENCHMARK_CAPTURE(projection, forward, Pass::forward)->Apply(projection_sizes);
BENCHMARK_CAPTURE(projection, input_gradient, Pass::input_gradient)->Apply(projection_sizes);
BENCHMARK_CAPTURE(projection, weight_gradient, Pass::weight_gradient)->Apply(projection_sizes);
BENCHMARK(causal_attention)->Arg(128)->Arg(512)->Arg(1024);
BENCHMARK(gelu_activation);
BENCHMARK(layer_normalization);
BENCHMARK(softmax_loss);
BENCHMARK(batch_normalization);
BENCHMARK(max_pooling);
BENCHMARK(convolution);
BENCHMARK(norm_and_adamw);
BENCHMARK(replayed_step)->Arg(16)->Arg(512);
BENCHMARK(replayed_forward);

}  // namespace
}  // namespace troupe::bench

int main(int argc, char** argv) {
  troupe::set_thread_budget(1);
  benchmark::SetDefaultTimeUnit(benchmark::kMicrosecond);
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  benchmark::RunSpecifiedBenchmarks();
}
