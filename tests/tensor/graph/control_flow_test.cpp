// Branches and loops, called directly and decided by the device in a replay.

#include "troupe/tensor/control_flow.hpp"

#include <cstdlib>
#include <set>

#include "graph_checks.hpp"

namespace troupe::test {
namespace {

Tensor number(int64_t value) { return full({}, value, {DType::i64, test_device()}); }

/// A function of one tensor, as a branch.
TensorFunction of_first(std::function<Tensor(const Tensor&)> f) {
  return [f = std::move(f)](const Tensors& in) -> Tensors { return {f(in[0])}; };
}

/// Three replays of cond(true, sum, other), and then three with false.
std::vector<Tensors> sum_or(const std::function<Tensor(const Tensor&)>& other, const Tensor& x) {
  const TensorFunction function = [&](const Tensors& in) {
    return cond(in[0], of_first([](const Tensor& y) { return sum(y); }),
                of_first([&](const Tensor& y) { return sum(other(y)); }), {in[1]});
  };
  std::vector<Tensors> calls(3, {number(1) == 1, x});
  calls.resize(6, {number(1) == 0, x});
  return expect_replays_equal(function, calls);
}

/// Runs `test` in a new process, where no library has made a handle or a plan yet.
void in_fresh_process(const std::function<void()>& test) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [&] {
    test();
    std::_Exit(testing::Test::HasFailure() ? 1 : 0);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "");
}

TEST(DeviceCond, FirstConvolutionOfAProcessMayBeInTheBranchNotTaken) {
  in_fresh_process([] {
    const Tensor w = noise({20, 16, 5});
    const auto results = sum_or([&](const Tensor& x) { return conv1d(x, w); }, noise({33, 16, 30}));
    EXPECT_NE(results[0][0].item(), results[3][0].item());
  });
}

TEST(DeviceCond, FirstTransformOfAProcessMayBeInTheBranchNotTaken) {
  in_fresh_process([] {
    const auto transform = [](const Tensor& x) {
      Tensor spectra = stft(x, 512);
      EXPECT_EQ(spectra.shape(), (Shape{257, 8193, 2}));
      return spectra;
    };
    const auto results = sum_or(transform, ones({1048576}, test_device()));
    for (int i = 0; i < 6; ++i) EXPECT_EQ(results[i][0].item(), i < 3 ? 1048576 : 4194816);
  });
}

TEST(DeviceCond, NestedBranchesEqualEager) {
  const TensorFunction function = [](const Tensors& in) {
    const auto inner = [&](auto* then, auto* otherwise) -> TensorFunction {
      return [=](const Tensors& x) { return cond(in[1], of_first(then), of_first(otherwise), x); };
    };
    return cond(in[0], inner(sigmoid, relu), inner(silu, neg), {in[2]});
  };
  const Tensor x = noise({5});
  const auto results = expect_replays_equal(function, {{number(1), number(1), x},
                                                       {number(1), number(0), x},
                                                       {number(0), number(1), x},
                                                       {number(0), number(0), x}});
  EXPECT_TRUE(same_bits(results[1][0], relu(x)));
  EXPECT_TRUE(same_bits(results[2][0], silu(x)));
}

TEST(DeviceCond, FortyInOneGraphEqualEager) {
  const TensorFunction function = [](const Tensors& in) {
    Tensors x = in;
    for (int i = 0; i < 40; ++i) {
      x = cond(x[0] == 2 * floor(x[0] / 2), of_first([](const Tensor& n) { return n / 2; }),
               of_first([](const Tensor& n) { return 3 * n + 1; }), x);
    }
    return x;
  };
  const auto start = [](int n) { return Tensors{full({}, n, test_device())}; };
  // The 40th number after 27 in Collatz's sequence.
  EXPECT_EQ(expect_replays_equal(function, {start(27), start(6), start(97)})[0][0].item(), 445);
}

TEST(DeviceCond, RandomNumbersInABranchEqualEagerAndAreNewEachReplay) {
  const TensorFunction function = [](const Tensors& in) {
    const TensorFunction once = [](const Tensors&) -> Tensors { return {noise({8})}; };
    const TensorFunction thrice = [&](const Tensors&) -> Tensors {
      const Tensor first = noise({8});
      const Tensor second = cond(in[0], once, once)[0];
      return {first + second + noise({8})};
    };
    Tensors results = cond(in[0], once, thrice);
    results.push_back(noise({8}));
    return results;
  };
  const auto results =
      expect_replays_equal(function, {{number(1)}, {number(1)}, {number(0)}, {number(0)}});
  std::set<float> distinct;
  for (const Tensors& call : results) {
    for (const float value : cat(call).to_vector<float>()) distinct.insert(value);
  }
  EXPECT_EQ(distinct.size(), 4 * 16);
}

TEST(DeviceCond, GradientIsThatOfTheBranchTaken) {
  const Tensor w = weight({3});
  const Tensor x = weight({3});
  const TensorFunction choice = [&](const Tensors& in) -> Tensors {
    const Tensor closed_over = 2 * w;
    const TensorFunction nested = [&](const Tensors& y) {
      return cond(in[0] > 1, of_first(square), std::identity{}, y);
    };
    const TensorFunction product = of_first([&](const Tensor& y) { return y * closed_over; });
    return {sum(cond(in[0], nested, product, {in[1]})[0])};
  };
  const auto with_gradients = [&](const TensorFunction& f) -> TensorFunction {
    return [&, f](const Tensors& in) {
      Tensors gradients = autograd::grad(f({in[0], x})[0], {x, w});
      if (!gradients[1].defined()) gradients[1] = zeros_like(w);
      return gradients;
    };
  };
  const std::vector<Tensors> expected{
      {2 * w, 2 * x}, {ones_like(x), zeros_like(w)}, {2 * x, zeros_like(w)}};
  // Eager; backward inside the graph; backward from outside, through the graph.
  for (const TensorFunction& f :
       {with_gradients(choice), compile(with_gradients(choice)), with_gradients(compile(choice))}) {
    for (const int way : {0, 1, 2, 0}) {
      EXPECT_TRUE(same_bits(cat(f({number(way)})), cat(expected[way]))) << "way " << way;
    }
  }
}

TEST(DeviceCond, BranchesThatDisagreeOrReadOnTheHostAreErrorsAndTheStreamGoesOn) {
  const auto against_identity = [](const TensorFunction& other) {
    return compile([=](const Tensors& in) { return cond(in[0], std::identity{}, other, {in[1]}); });
  };
  const Tensors arguments{number(1), noise({3})};
  EXPECT_ERROR(against_identity(of_first([](const Tensor& x) { return sum(x); }))(arguments),
               ShapeError, "cond: one branch gives [f32(3)");
  EXPECT_ERROR(against_identity([](const Tensors&) { return Tensors{}; })(arguments), ShapeError,
               "and the other []");
  EXPECT_ERROR(
      against_identity(of_first([](const Tensor& x) { return x * x[0].item(); }))(arguments), Error,
      "cannot read a value on the host");
  EXPECT_ERROR(cond(arguments[1], nullptr, nullptr), ShapeError, "(3) is not one element");
  EXPECT_TRUE(same_bits(against_identity(of_first(neg))(arguments)[0], arguments[1]));
}

Tensor turns_left(const Tensors& state) { return state[0] > 0; }

TEST(DeviceLoop, AnyNumberOfTurnsEqualsEagerNoneIncluded) {
  const TensorFunction fibonacci = [](const Tensors& in) {
    const auto body = [](const Tensors& s) -> Tensors { return {s[0] - 1, s[1] + s[2], s[1]}; };
    return while_loop(turns_left, body, {in[0], number(1), number(0)});
  };
  const auto results = expect_replays_equal(fibonacci, {{number(10)}, {number(0)}, {number(1)}});
  EXPECT_EQ(results[0][2].item(), 55);
  EXPECT_EQ(results[1][2].item(), 0);
}

TEST(DeviceLoop, NestsWithBranchesAndDrawsNewNumbersEachTurn) {
  const TensorFunction walk = [](const Tensors& in) {
    const TensorFunction step = [](const Tensors& s) -> Tensors {
      const TensorFunction draw = [](const Tensors&) -> Tensors { return {noise({4})}; };
      const Tensor latest = cond(s[0] > 1, draw, draw)[0];
      return {s[0] - 1, latest, s[2] + sum(latest == s[1])};
    };
    const TensorFunction round = [&](const Tensors& s) -> Tensors {
      const Tensors inner = while_loop(turns_left, step, s);
      return {s[0] - 1, inner[1], inner[2]};
    };
    return while_loop(turns_left, round, {in[0], noise({4}), number(0)});
  };
  const auto results = expect_replays_equal(walk, {{number(3)}, {number(0)}, {number(3)}});
  EXPECT_EQ(results[0][2].item(), 0) << "a turn drew the numbers of the one before";
  EXPECT_FALSE(equal(results[0][1], results[2][1]));
}

TEST(DeviceLoop, GradientPassesOnlyOutsideAGraph) {
  const Tensor x = full({}, 3, test_device()).requires_grad_();
  const TensorFunction power = [&](const Tensors& in) {
    const auto body = [&](const Tensors& s) -> Tensors { return {s[0] - 1, s[1] * x}; };
    return while_loop(turns_left, body, {in[0], ones_like(x)});
  };
  EXPECT_EQ(autograd::grad(power({number(4)})[1], {x})[0].item(), 4 * 27);
  const Tensor replayed = compile(power)({number(4)})[1];
  EXPECT_EQ(replayed.item(), 81);
  EXPECT_ERROR(replayed.backward(), Error, "no gradient can pass through a loop in a graph");
}

TEST(DeviceLoop, BodyThatWorksInPlaceLeavesTheFirstStateAlone) {
  const TensorFunction function = [](const Tensors& in) -> Tensors {
    const auto body = of_first([](const Tensor& n) { return n -= 1; });
    return {while_loop(turns_left, body, in)[0], in[0] * 1};
  };
  EXPECT_EQ(expect_replays_equal(function, {{number(3)}})[0][1].item(), 3);
}

TEST(DeviceLoop, BodyThatChangesAShapeIsAnError) {
  const TensorFunction growing = [](const Tensors& in) {
    return while_loop(turns_left, of_first([](const Tensor& n) { return n.unsqueeze(0); }), in);
  };
  for (const TensorFunction& f : {growing, compile(growing)}) {
    EXPECT_ERROR(f({number(1)}), ShapeError, "must keep shapes and types");
  }
}

}  // namespace
}  // namespace troupe::test
