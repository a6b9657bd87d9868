// Captured graphs: a replay equals running the function.

#include "troupe/tensor/graph.hpp"

#include <thread>

#include "graph_checks.hpp"
#include "troupe/tensor/control_flow.hpp"
#include "troupe/tensor/nn.hpp"
#include "troupe/tensor/optim.hpp"

namespace troupe::test {
namespace {

TEST(DeviceGraph, NewValuesAreReplayedAndNewShapesAreCapturedAnew) {
  int calls = 0;
  const TensorFunction compiled = compile([&](const Tensors& in) -> Tensors {
    ++calls;
    return {tanh(in[0]) * 2};
  });
  const Tensor first = noise({3});
  const Tensor kept = compiled({first})[0];
  EXPECT_EQ(calls, 2) << "once to warm up, and once to capture";
  for (const auto& [size, total] : {std::pair{3, 2}, {5, 4}, {3, 4}, {5, 4}}) {
    const Tensor x = noise({2, size}).transpose().select(1, 0);
    EXPECT_TRUE(same_bits(compiled({x})[0], tanh(x) * 2));
    EXPECT_EQ(calls, total);
  }
  EXPECT_TRUE(same_bits(kept, tanh(first) * 2)) << "a later replay changed an earlier result";

  compiled({first.to(DType::f64)});
  const UsePrecision other(Precision::bf16);
  compiled({first});
  EXPECT_EQ(calls, 8);
}

TEST(DeviceGraph, EveryKindOfOperationReplaysWithItsGradient) {
  const Tensor table = weight({7, 8});
  const Tensor filters = weight({2, 4, 3, 3});
  const Tensor gain = weight({8});
  const TensorFunction function = [&](const Tensors& in) -> Tensors {
    const Tensor x = layer_norm(embedding(in[0], table), gain, {});  // [2, 6, 8]
    const Tensor heads = dropout(x, 0.2).view({2, 6, 4, 2}).transpose(1, 2);
    const Tensor shared = heads.narrow(1, 0, 2);
    const Tensor mixed = attention(heads, shared, shared, {.causal = true, .dropout = 0.1});
    const Tensor images = conv2d(mixed, filters, {}, {.padding = 1});
    const Tensor large = upsample(batch_norm(images, {}, {}), {8, 4}, Interpolation::bilinear);
    const Tensor pooled = max_pool2d(large, 2) * avg_pool2d(large, 2);
    const Tensor loss = cross_entropy(linear(tril(x), table), in[0]) + mean(pooled) +
                        mean(square(stft(x.flatten(), 16))) + logsumexp(softmax(x));
    Tensors results = autograd::grad(loss, {table, filters, gain});
    results.push_back(loss.detach());
    return results;
  };
  for (const Precision precision : {Precision::fp32, Precision::bf16}) {
    const UsePrecision scope(precision);
    const Device device = test_device();
    expect_replays_equal(function,
                         {{randint(0, 7, {2, 6}, device)}, {randint(0, 7, {2, 6}, device)}});
  }
}

TEST(DeviceGraph, ConstantsStartAfreshInEveryReplay) {
  const TensorFunction function = [](const Tensors& in) -> Tensors {
    const Tensor freed_early = sum(exp(in[0]) * in[0]);
    const Tensor constant = tensor({1.F, 2.F, 3.F}).to(test_device());
    constant += in[0];
    return {constant * freed_early + arange(3, test_device())};
  };
  expect_replays_equal(function, {{noise({3})}, {noise({3})}, {noise({3})}});
}

TEST(DeviceGraph, ChangesInPlaceHappenOncePerCall) {
  const Tensor total = zeros({2}, test_device());
  const TensorFunction compiled = compile([&](const Tensors& in) -> Tensors {
    total += in[0];
    in[0] *= 2;
    return {};
  });
  const Tensor x = ones({2}, test_device());
  compiled({x});
  const autograd::Saved saved(total);
  compiled({x});
  EXPECT_EQ(total.to_vector<float>(), (std::vector{3.F, 3.F}));
  EXPECT_EQ(x.to_vector<float>(), (std::vector{4.F, 4.F}));
  EXPECT_ERROR(*saved, Error, "changed in place");
}

TEST(DeviceGraph, TrainingWithBackwardInsideEqualsPlainTraining) {
  const auto train = [](bool captured) {
    manual_seed(3);
    nn::Sequential model;
    model.add<nn::Linear>(4, 6);
    model.add<nn::BatchNorm>(6);
    model.add<nn::Dropout>(0.3);
    model.to(test_device());
    optim::Optimizer optimizer(model.parameters(), optim::AdamW{.lr = 0.1});
    const TensorFunction pass = [&](const Tensors& in) -> Tensors {
      mean(exp(model(in[0]))).backward();
      return {};
    };
    const TensorFunction chosen = captured ? compile(pass) : pass;
    Tensors state;
    for (int step = 0; step < 3; ++step) {
      const Tensor x = weight({5, 4});
      pass({noise({5, 4})});
      if (step != 1) optimizer.zero_grad();
      chosen({x});
      chosen({x});
      optimizer.step();
      state.push_back(x.grad().flatten());
    }
    for (const auto& named : model.named_tensors()) state.push_back(named.tensor.flatten());
    return cat(state);
  };
  EXPECT_TRUE(same_bits(train(true), train(false)));
}

TEST(DeviceGraph, BackwardPassesThroughCallsThatAreOpenAtOnce) {
  const Tensor w = weight({3, 3});
  const Tensor x = weight({2, 3});
  int calls = 0;
  const TensorFunction layer = [&](const Tensors& in) -> Tensors {
    ++calls;
    return {tanh(matmul(in[0], w)), in[0].detach() + 1};
  };
  const auto gradients = [&](const TensorFunction& f) {
    const Tensors inner = f({2 * x});
    EXPECT_FALSE(inner[1].requires_grad());
    return cat(autograd::grad(sum(f({inner[0]})[0] * inner[1]), {w, x}));
  };
  const TensorFunction compiled = compile(layer);
  for (int step = 0; step < 3; ++step) {
    const Tensor expected = gradients(layer);
    calls = 0;
    EXPECT_TRUE(same_bits(gradients(compiled), expected));
    EXPECT_EQ(calls, step == 0 ? 4 : 0);
    w.detach() *= 0.5;
  }
}

TEST(DeviceGraph, CompiledFunctionInsideAnotherBecomesPartOfItsGraph) {
  const TensorFunction inner =
      compile([](const Tensors& in) -> Tensors { return {dropout(in[0], 0.5)}; });
  expect_replays_equal([&](const Tensors& in) { return inner(inner(in)); },
                       {{noise({40})}, {noise({40})}});
}

TEST(DeviceGraph, ReplayReusesTheMemoryOfWhatIsNoLongerNeeded) {
  const Tensor x = noise({1 << 14});
  const int64_t before = memory_stats(test_device()).in_use;
  Tensor y;
  const Graph graph(test_device(), [&] {
    y = x;
    for (int i = 0; i < 50; ++i) y = y + 1;
  });
  EXPECT_LE(memory_stats(test_device()).in_use - before, 4 * x.bytes());
  x.copy_(2);
  const Tensor newcomer = zeros_like(x);
  graph.replay();
  EXPECT_TRUE(same_bits(y, full(x.shape(), 52, x.options())));
  EXPECT_TRUE(same_bits(newcomer, zeros_like(x)));
}

TEST(DeviceGraph, ThreadsWithStreamsOfTheirOwnShareOneFunction) {
  const TensorFunction compiled =
      compile([](const Tensors& in) -> Tensors { return {sum(in[0] * in[0])}; });
  std::vector<std::jthread> threads;
  for (int value = 1; value <= 3; ++value) {
    threads.emplace_back([&, value] {
      const UseStream own(new_stream(test_device()));
      for (int i = 0; i < 10; ++i) {
        EXPECT_EQ(compiled({full({64}, value, test_device())})[0].item(), 64 * value * value);
      }
    });
  }
}

TEST(DeviceGraph, TensorThatOutlivesTheWarmUpIsAnError) {
  Tensor cache;
  Tensor state = noise({2});
  Tensors log;
  const std::vector<std::function<void(const Tensor&)>> keepers{
      [&](const Tensor& x) { cache = cache.defined() ? cache : x * 2; },
      [&](const Tensor& x) { state = state + x; },
      [&](const Tensor& x) { log.push_back(x * 2); },
  };
  for (const auto& keep : keepers) {
    const Tensor x = noise({2});
    EXPECT_ERROR(Graph(test_device(), [&] { keep(x); }), Error, "kept a tensor from its warm-up");
  }
}

TEST(DeviceGraph, ChangingAnArgumentThatHasAnotherNameIsAnError) {
  const Tensor w = zeros({2}, test_device());
  const TensorFunction writes_argument = compile([&](const Tensors& in) -> Tensors {
    in[0] += 1;
    return {in[1] * w};
  });
  const TensorFunction writes_weight = compile([&](const Tensors& in) -> Tensors {
    w += 1;
    return in;
  });
  const Tensor x = zeros_like(w);
  EXPECT_ERROR(writes_argument({x, x}), InputError, "argument 0 shares memory");
  EXPECT_ERROR(writes_argument({w, x}), InputError, "argument 0 shares memory");
  EXPECT_ERROR(writes_weight({x, w}), InputError, "argument 1 shares memory");
  writes_argument({x, w});
  writes_weight({x, x});
  EXPECT_EQ(sum(x + w).item(), 4);
}

TEST(DeviceGraph, BackwardRefusesAWeightThatItNeedsAndThatHasChanged) {
  const Tensor w = noise({2});
  const Tensor bias = weight({2});
  const TensorFunction f = [&](const Tensors& in) -> Tensors { return {sum(in[0] * w + bias)}; };
  for (const TensorFunction& chosen : {f, compile(f)}) {
    const Tensor x = weight({2});
    const Tensor harmless = chosen({x})[0];
    bias.detach() += 1;
    harmless.backward();
    EXPECT_TRUE(same_bits(x.grad(), w));
    const Tensor stale = chosen({x})[0];
    w += 1;
    EXPECT_ERROR(stale.backward(), Error, "changed in place after it was saved");
  }
}

TEST(CudaGraph, HostTensorsThatAReplayWouldMissAreRefused) {
  REQUIRE_CUDA(1);
  const Tensor host = ones({1});
  const auto never = [](const Tensors&) { return zeros({1}); };
  EXPECT_ERROR(Graph(cuda(), [&] { host.to(cuda()); }), Error, "cannot copy an earlier tensor");
  EXPECT_ERROR(Graph(cuda(), [&] { host += 1; }), Error, "cannot change an earlier tensor");
  EXPECT_ERROR(Graph(cuda(), [&] { cond(host, std::identity{}, std::identity{}); }), TypeError,
               "the condition is on cpu");
  EXPECT_ERROR(Graph(cuda(), [&] { while_loop(never, std::identity{}, {}); }), TypeError,
               "the condition is on cpu");
  EXPECT_EQ(host.item(), 1);
}

TEST(CudaGraph, WarmUpMayNeedMorePlansThanTheCacheKeeps) {
  REQUIRE_CUDA(1);
  constexpr int64_t count = 1030;
  const Tensor row = ones({1, count}, cuda());
  const Tensor total = zeros({1, 1}, cuda());
  const Graph graph(cuda(), [&] {
    for (int64_t size = 1; size <= count; ++size) {
      const Tensor part = row.slice(1, 0, size);
      total += matmul(part, part.transpose());
    }
  });
  graph.replay();
  EXPECT_EQ(total.item<int64_t>(), count * (count + 1) / 2);
}

TEST(DeviceGraph, WhatCannotBeCapturedIsAnErrorAndTheStreamGoesOn) {
  const Tensor w = weight({2});
  w.set_grad(ones_like(w));
  optim::Optimizer optimizer({w}, optim::SGD{});
  const StreamPtr other = new_stream(test_device());
  const std::vector<std::pair<std::function<void()>, std::string>> faults{
      {[&] { sum(w).item(); }, "cannot read a value on the host while capturing"},
      {[&] { const UseStream use(other); }, "cannot use another stream"},
      {[&] { optimizer.step(); }, "cannot step an optimizer"},
      {[] { manual_seed(1); }, "cannot call manual_seed"},
      {[] { Graph(test_device(), [] {}); }, "capturing another graph"},
  };
  for (const auto& fault : faults) {
    const TensorFunction compiled = compile([&](const Tensors& in) -> Tensors {
      sum(w * in[0]).backward();
      fault.first();
      return in;
    });
    EXPECT_ERROR(compiled({noise({2})}), Error, fault.second);
    EXPECT_FALSE(is_capturing());
    EXPECT_EQ(sum(w.grad()).item(), 2);
  }
  expect_replays_equal([](const Tensors& in) -> Tensors { return {-in[0]}; }, {{noise({2})}});
  EXPECT_ERROR(compile(nullptr), InputError, "the function is empty");
  EXPECT_ERROR(compile(std::identity{})({}), InputError, "needs a tensor argument");
}

}  // namespace
}  // namespace troupe::test
