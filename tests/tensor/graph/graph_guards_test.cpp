// A compiled function gives what a direct call gives, whatever has changed since its capture.

#include <cstdlib>
#include <random>

#include "graph_checks.hpp"
#include "troupe/tensor/control_flow.hpp"
#include "troupe/tensor/nn.hpp"
#include "troupe/tensor/optim.hpp"

namespace troupe::test {
namespace {

Tensor flag_of(bool value) { return full({}, value, {DType::boolean, test_device()}); }

/// Runs `story` with `std::identity` and with `compile`, and expects the same bits from both.
void expect_same_story(
    const std::function<Tensors(const std::function<TensorFunction(TensorFunction)>&)>& story) {
  manual_seed(5);
  const Tensors direct = story(std::identity{});
  manual_seed(5);
  const Tensors compiled = story(compile);
  ASSERT_EQ(compiled.size(), direct.size());
  for (size_t i = 0; i < direct.size(); ++i) {
    ASSERT_EQ(compiled[i].defined(), direct[i].defined()) << "result " << i;
    if (!direct[i].defined()) continue;
    EXPECT_TRUE(same_bits(compiled[i], direct[i])) << "result " << i;
  }
}

TEST(DeviceGuards, EachModeHasAGraphWhichIsCapturedOnce) {
  nn::Dropout layer(0.5);
  int runs = 0;
  const TensorFunction compiled = compile([&](const Tensors& in) -> Tensors {
    ++runs;
    return {layer(in[0])};
  });
  const Tensor x = ones({64}, test_device());
  for (const bool training : {true, false, true, false}) {
    layer.train(training);
    EXPECT_EQ(equal(compiled({x})[0], x), !training);
  }
  EXPECT_EQ(runs, 4);
}

TEST(DeviceGuards, ModeThatTheFunctionSetsIsSetByEveryCall) {
  expect_same_story([](const auto& wrap) {
    nn::Dropout layer(0.5);
    const TensorFunction f = wrap([&](const Tensors& in) -> Tensors {
      const Tensor y = layer(in[0]);
      layer.eval();
      return {y};
    });
    Tensors results;
    for (int call = 0; call < 4; ++call) {
      if (call % 2 == 0) layer.train();
      results.push_back(f({noise({16})})[0]);
      EXPECT_FALSE(layer.is_training());
    }
    return results;
  });
}

TEST(DeviceGuards, UnfrozenWeightGetsItsGradientAndAFrozenOneNone) {
  expect_same_story([](const auto& wrap) {
    const Tensor w = noise({3});
    const TensorFunction f = wrap([&](const Tensors& in) -> Tensors { return {sum(in[0] * w)}; });
    Tensors gradients;
    for (const bool trained : {false, true, false}) {
      w.requires_grad_(trained).set_grad({});
      f({weight({3})})[0].backward();
      gradients.push_back(w.grad());
    }
    return gradients;
  });
}

TEST(DeviceGuards, NewDataAndNewTensorsInOldVariablesAreSeen) {
  expect_same_story([](const auto& wrap) {
    Tensor w = noise({2, 2});
    Tensor bias;
    nn::Sequential tail;
    const TensorFunction f =
        wrap([&](const Tensors& in) -> Tensors { return {tail(linear(in[0], w, bias))}; });
    const Tensor x = noise({1, 2});
    Tensors results = f({x});
    for (const auto& change : std::vector<std::function<void()>>{
             [&] { w.set_data(noise({2, 2})); }, [&] { w = w * 2; }, [&] { bias = noise({2}); },
             [&] { nn::tie(noise({2}), bias); }, [&] { tail.add<nn::Apply>(neg); }}) {
      change();
      results.push_back(f({x})[0]);
    }
    return results;
  });
}

TEST(DeviceGuards, GradientThatIsReadIsThePresentOneAndCostsNoNewCapture) {
  int runs = 0;
  expect_same_story([&](const auto& wrap) {
    const Tensor w = weight({3});
    const TensorFunction descend = wrap([&](const Tensors& in) -> Tensors {
      ++runs;
      if (!w.grad().defined()) return in;
      w.grad() *= 0.5;
      return {in[0] - w.grad()};
    });
    runs = 0;
    Tensors results;
    for (int step = 0; step < 6; ++step) {
      w.set_grad({});
      if (step % 3 != 1) sum(w * noise({3})).backward();
      results.insert(results.end(), {descend({w.detach()})[0], w.grad()});
    }
    return results;
  });
  EXPECT_EQ(runs, 4);
}

TEST(DeviceGuards, GradientThatWasHandedOutOutlivesTheNextStep) {
  expect_same_story([](const auto& wrap) {
    const Tensor w = weight({3});
    const TensorFunction pass = wrap([&](const Tensors& in) -> Tensors {
      sum(w * in[0]).backward();
      return {};
    });
    Tensors kept;
    for (int step = 0; step < 4; ++step) {
      if (step != 2) w.set_grad({});
      pass({noise({3})});
      kept.push_back(w.grad().slice(0, 1));
    }
    return kept;
  });
}

TEST(DeviceGuards, ArgumentsGradientIncludesWhatItHadBefore) {
  expect_same_story([](const auto& wrap) {
    const Tensor x = weight({3});
    const TensorFunction f = wrap([](const Tensors& in) -> Tensors {
      sum(exp(in[0])).backward();
      return {in[0].grad().clone()};
    });
    return Tensors{f({x})[0], f({x})[0], x.grad()};
  });
}

TEST(DeviceGuards, WeightOfTheBranchNotTakenHasNoGradientAndDoesNotDecay) {
  for (const bool backward_inside : {true, false}) {
    expect_same_story([&](const auto& wrap) {
      const Tensors weights{weight({3}), weight({3}), zeros({3}, test_device()).requires_grad_()};
      optim::Optimizer optimizer(weights, optim::AdamW{.lr = 0.1, .weight_decay = 0.5});
      const TensorFunction f = wrap([&](const Tensors& in) -> Tensors {
        const Tensor steep = sqrt(weights[2]);  // Zero times its slope is NaN.
        const Tensor loss = cond(
            in[0], [&](const Tensors&) { return Tensors{sum(weights[0])}; },
            [&](const Tensors&) { return Tensors{sum(weights[1] * steep)}; })[0];
        if (backward_inside) loss.backward();
        return {loss};
      });
      Tensors results;
      for (int step = 0; step < 2; ++step) {
        optimizer.zero_grad();
        const Tensor loss = f({flag_of(true)})[0];
        if (!backward_inside) loss.backward();
        optimizer.step();
        for (const Tensor& w : weights) results.insert(results.end(), {w.clone(), w.grad()});
      }
      return results;
    });
  }
}

TEST(DeviceGuards, BackwardInABranchGivesAGradientOnlyIfThatIsTaken) {
  expect_same_story([](const auto& wrap) {
    const Tensor w = weight({3});
    const auto learn = [&](const Tensors&) -> Tensors {
      sum(square(w)).backward();
      return {};
    };
    const TensorFunction f =
        wrap([&](const Tensors& in) { return cond(in[0], learn, std::identity{}); });
    Tensors gradients;
    for (const bool taken : {false, true, false}) {
      w.set_grad({});
      f({flag_of(taken)});
      gradients.push_back(w.grad());
    }
    return gradients;
  });
}

TEST(DeviceGuards, TensorsThatTheFunctionLeavesInVariablesAreThoseOfEachCall) {
  for (int kind = 0; kind < 3; ++kind) {
    expect_same_story([&](const auto& wrap) {
      Tensor last;
      Tensors list;
      const TensorFunction f = wrap([&](const Tensors& in) -> Tensors {
        if (kind == 0) last = in[0] * 2;
        if (kind == 1) last = in[0];
        if (kind == 2) list = Tensors{exp(in[0])};
        return {};
      });
      Tensors kept;
      for (const int size : {2, 3, 2}) {
        f({noise({size})});
        kept.push_back(kind == 2 ? list[0] : last);
      }
      return kept;
    });
  }
}

TEST(DeviceGuards, GradientUnderASecondNameIsTheSameTensor) {
  for (const bool borrows : {false, true}) {
    expect_same_story([&](const auto& wrap) {
      const Tensor w = weight({2});
      w.set_grad(noise({2}));
      const Tensor gradient = w.grad();
      const TensorFunction f = wrap([&](const Tensors& in) -> Tensors {
        borrows ? w.set_grad(in[0]) : sum(w * in[0]).backward();
        return {borrows ? in[0] : gradient * 1};
      });
      Tensors kept;
      for (int call = 0; call < 3; ++call) kept.insert(kept.end(), {f({noise({2})})[0], w.grad()});
      return kept;
    });
  }
}

TEST(DeviceGuards, WhatTheHostDoesAboutABranchDependsOnWhichIsTaken) {
  for (const bool sets_mode : {false, true}) {
    expect_same_story([&](const auto& wrap) {
      const Tensor w = weight({2});
      nn::Dropout layer(0.5);
      const TensorFunction f = wrap([&](const Tensors& in) -> Tensors {
        const auto unused = [&](const Tensors& x) -> Tensors {
          if (sets_mode) layer.eval();
          return {x[0] * w};
        };
        sum(cond(in[0], std::identity{}, unused, {in[1]})[0]).backward();
        return {flag_of(!sets_mode && w.grad().defined())};
      });
      return Tensors{f({flag_of(true), weight({2})})[0], flag_of(layer.is_training())};
    });
  }
}

TEST(DeviceGuards, WhatNoReplayCouldFollowIsAnError) {
  const Tensor w = weight({2});
  const Graph graph(test_device(), [&] { w.detach() += 1; });
  w.set_data(noise({2}));
  EXPECT_ERROR(graph.replay(), Error, "set_data");
  const auto clear = [&](const Tensors&) -> Tensors {
    w.set_grad({});
    return {};
  };
  const TensorFunction f = compile([&](const Tensors& in) { return cond(in[0], clear, clear); });
  EXPECT_ERROR(f({flag_of(true)}), Error, "in a branch or a loop");

  Tensor a = noise({2});
  Tensor b = noise({2});
  const auto run = [](const std::function<void(const Tensor&)>& body) {
    compile([&](const Tensors& in) {
      body(in[0]);
      return in;
    })({noise({2})});
  };
  EXPECT_ERROR(run([&](const Tensor&) { std::swap(a, b); }), Error, "variable that it has read");
  EXPECT_ERROR(run([&](const Tensor& x) { a = sum(a).defined() ? x : a; }), Error,
               "that it has read");
  EXPECT_ERROR(run([&](const Tensor& x) { b.set_data(x); }), Error, "use copy_");
}

TEST(CudaGuards, HostTensorThatHasChangedIsReadAgain) {
  REQUIRE_CUDA(1);
  const Tensor scale = ones({});
  const TensorFunction f =
      compile([&](const Tensors& in) -> Tensors { return {in[0] * scale.item()}; });
  f({ones({}, cuda())});
  scale += 2;
  EXPECT_EQ(f({ones({}, cuda())})[0].item(), 3);
}

/// A model and its training, which random changes act on.
struct Subject : nn::Module {
  Subject(bool compiled, bool backward_inside) : backward_inside(backward_inside) {
    to(test_device());
    if (compiled) pass = compile(pass);
  }

  /// Returns all that a user could look at afterwards.
  Tensors act(int change, int target, bool either) {
    const Tensor chosen = parameters().at(target % parameters().size());
    if (change == 0) modules().at(target % modules().size())->train(either);
    if (change == 1) chosen.requires_grad_(either);
    if (change == 2) chosen.set_data(noise(chosen.shape()));
    if (change == 3) chosen.detach() *= 0.5;
    if (change == 4) chosen.set_grad(either ? noise(chosen.shape()) : Tensor());
    if (change == 5) offset = noise({3});
    if (change == 6) optimizer.step();
    if (change == 7) optimizer.zero_grad();
    Tensors seen;
    if (change >= 8) {
      const Tensor x = weight({4 + target % 2, 3});
      seen = pass({flag_of(either), x});
      if (!backward_inside) seen[0].backward();
      seen.push_back(x.grad());
    }
    for (const nn::NamedTensor& named : named_tensors()) seen.push_back(named.tensor.clone());
    if (target % 3 == 0) {  // Not always, since looking at a gradient may move it.
      for (const Tensor& parameter : parameters()) seen.push_back(parameter.grad());
    }
    for (Tensor& x : seen) x = x.defined() ? x.detach() : x;
    return seen;
  }

  Tensors run(const Tensors& in) {
    if (!is_capturing()) ++direct_calls;
    const Tensor h = dropout(norm(first(in[1] + offset)));
    const Tensor last_gradient = first.bias.grad();
    const Tensor report = last_gradient.defined() ? sum(last_gradient) : zeros({}, test_device());
    const Tensor y = cond(
        in[0], [&](const Tensors&) { return Tensors{left(h)}; },
        [&](const Tensors&) { return Tensors{right(in[1])}; })[0];
    const Tensor loss = mean(square(y));
    if (backward_inside) loss.backward();
    return {loss, report};
  }

  bool backward_inside;
  int direct_calls = 0;
  nn::Linear& first = add_module<nn::Linear>("first", 3, 3);
  nn::BatchNorm& norm = add_module<nn::BatchNorm>("norm", 3);
  nn::Dropout& dropout = add_module<nn::Dropout>("dropout", 0.25);
  nn::Linear& left = add_module<nn::Linear>("left", 3, 2);
  nn::Linear& right = add_module<nn::Linear>("right", 3, 2);
  Tensor offset = noise({3});
  optim::Optimizer optimizer{parameters(), optim::SGD{.lr = 0.01, .weight_decay = 1}};
  TensorFunction pass = [this](const Tensors& in) { return run(in); };
};

TEST(DeviceGuards, CompiledEqualsDirectUnderRandomChanges) {
  const char* given = std::getenv("TROUPE_TEST_SEED");
  const uint64_t first_seed = given != nullptr ? std::stoull(given) : 1;
  for (uint64_t seed = first_seed; seed < first_seed + (test_device().is_cpu() ? 20 : 2); ++seed) {
    manual_seed(seed);
    Subject direct(false, seed % 2 == 0);
    manual_seed(seed);
    Subject compiled(true, seed % 2 == 0);
    std::mt19937_64 random(seed);
    for (int turn = 0; turn < 100; ++turn) {
      const auto change = static_cast<int>(random() % 14);
      const auto target = static_cast<int>(random() % 1000);
      const bool either = random() % 2 == 0;
      SCOPED_TRACE(fmt::format("TROUPE_TEST_SEED={}, turn {}, change {}", seed, turn, change));
      const auto seen_by = [&](Subject& subject) {
        const UseRandomKey key(random_key({seed, static_cast<uint64_t>(turn)}));
        return subject.act(change, target, either);
      };
      const Tensors expected = seen_by(direct);
      const Tensors actual = seen_by(compiled);
      for (size_t i = 0; i < expected.size(); ++i) {
        ASSERT_EQ(actual.at(i).defined(), expected[i].defined()) << "value " << i;
        if (!expected[i].defined()) continue;
        ASSERT_TRUE(close(actual[i], expected[i], 1e-4, 1e-5)) << "value " << i;
      }
    }
    EXPECT_EQ(compiled.direct_calls, 0) << "TROUPE_TEST_SEED=" << seed;
  }
}

}  // namespace
}  // namespace troupe::test
