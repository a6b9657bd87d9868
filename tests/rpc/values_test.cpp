// What a worker sends is one version of its state, and its random numbers are its own.

#include <mutex>
#include <thread>

#include "workers.hpp"

namespace troupe::test {
namespace {

using Values = Workers;

struct Pair {
  Tensor first, second;
  TROUPE_FIELDS(first, second)
};

class Counters {
 public:
  Tensor one() {
    const std::scoped_lock lock(mutex_);
    return pair_.first;
  }
  Pair views() {
    const std::scoped_lock lock(mutex_);
    return {pair_.first.slice(0, 1), pair_.second.detach()};
  }
  void count(int times) {
    for (int i = 0; i < times; ++i) {
      const std::scoped_lock lock(mutex_);
      for (const Tensor& x : {pair_.first, pair_.second, pair_.first, pair_.second}) x += 0.5;
    }
  }
  Tensor taken_before_own_change() const {
    Tensor taken = pair_.first;
    pair_.first += 1;
    return taken;
  }

 private:
  std::mutex mutex_;
  Pair pair_{zeros({1 << 19}), zeros({1 << 19})};
};

void raise_by_one(const Tensor& x) { x += 1; }

const Tensor& state() {
  static const Tensor shared = zeros({1 << 18});
  return shared;
}

void raise_state() { raise_by_one(state()); }

// These three take their handles, open the gate of rank 0, and wait for their own.

Tensor taken_before_an_unrelated_call() {
  Tensor taken = state();
  rpc::call<open_gate>(0);
  await_gate();
  rpc::call<gate_is_open>(0);
  return taken;
}

rpc::Future<Tensor> taken_for_a_continuation() {
  auto give = [taken = state()] {
    await_gate();
    return taken;
  };
  return rpc::call_async<open_gate>(0).then(std::move(give));
}

Tensor taken_many_times() {
  const Tensors taken(100, state());
  rpc::call<open_gate>(0);
  await_gate();
  return taken.back();
}

Tensor taken_before_a_thread() {
  Tensor taken = state();
  std::jthread(raise_state).join();
  rpc::call_async<raise_state>(rpc::self()).wait_for(60s);
  return taken;
}

Tensor taken_before_a_call(const rpc::Ref<Tensor>& ref) {
  Tensor taken = *ref.local();
  ref.call<raise_by_one>();
  return taken;
}

Tensors filled_by_a_thread(const Tensor& given) {
  Tensors results{given, zeros_like(given)};
  std::jthread([&] { std::ranges::for_each(results, raise_by_one); }).join();
  return results;
}

Tensor draw() { return randn({4}); }

const AtStart register_values([] {
  rpc::register_class<Counters>("Counters");
  rpc::register_function<&Counters::one>("Counters.one");
  rpc::register_function<&Counters::views>("Counters.views");
  rpc::register_function<&Counters::count>("Counters.count");
  rpc::register_function<&Counters::taken_before_own_change>("Counters.own_change");
  rpc::register_function<raise_by_one>("raise_by_one");
  rpc::register_function<taken_before_a_call>("taken_before_a_call");
  rpc::register_function<filled_by_a_thread>("filled_by_a_thread");
  rpc::register_function<raise_state>("raise_state");
  rpc::register_function<taken_before_a_thread>("taken_before_a_thread");
  rpc::register_function<taken_before_an_unrelated_call>("unrelated");
  rpc::register_function<taken_for_a_continuation>("continuation");
  rpc::register_function<taken_many_times>("many");
  rpc::register_function<draw>("draw");
});

bool is_one_whole_number(const Tensor& x) {
  return equal(min(x), max(x)) && equal(floor(min(x)), min(x));
}

TEST_F(Values, GetterUnderItsOwnLockGivesOneVersion) {
  const auto counters = rpc::create<Counters>(1);
  for (int round = 0; round < 40; ++round) {
    const auto counting = counters.call_async<&Counters::count>(10);
    const auto one = counters.call_async<&Counters::one>();
    const auto views = counters.call_async<&Counters::views>();
    rpc::wait_all<void>({counting, counters.call_async<&Counters::count>(10)});
    ASSERT_TRUE(is_one_whole_number(one.wait()));
    ASSERT_TRUE(is_one_whole_number(cat({views.wait().first, views.wait().second})));
  }
}

TEST_F(Values, ResultHasTheChangesThatItsFunctionMadeOrWaitedFor) {
  EXPECT_EQ(min(rpc::create<Counters>(1).call<&Counters::taken_before_own_change>()).item(), 1);
  EXPECT_EQ(rpc::call<taken_before_a_call>(0, rpc::share(zeros({}))).item(), 1);
  EXPECT_EQ(sum(cat(rpc::call<filled_by_a_thread>(1, zeros({1})))).item(), 2);
  rpc::call<raise_state>(1);
  EXPECT_EQ(min(rpc::call<taken_before_a_thread>(1)).item(), 3);
}

class SlowGetter : public Workers, public testing::WithParamInterface<const char*> {};

INSTANTIATE_TEST_SUITE_P(Values, SlowGetter, testing::Values("unrelated", "continuation", "many"));

TEST_P(SlowGetter, GivesWhatItTookAndCostsOneCopy) {
  rpc::call<raise_state>(1);
  const rpc::Future<rpc::Value> result = rpc::call_async(1, GetParam());
  await_gate();
  rpc::call<raise_state>(1);
  rpc::call<open_gate>(1);
  EXPECT_EQ(max(result.wait().as<Tensor>()).item(), 1);
  EXPECT_LT(rpc::call<peak_tensor_memory>(1), 4 << 20);
}

TEST_F(Values, FetchDuringAnOptimizersStepGivesOneVersion) {
  const auto parameter = rpc::share(zeros({1 << 21}).requires_grad_());
  const rpc::Optimizer optimizer({parameter}, optim::SGD{.lr = 1});
  const rpc::ContextScope context;
  context.backward({sum(*parameter.local())});
  for (int round = 0; round < 30; ++round) {
    const rpc::Future<Tensor> fetched = parameter.fetch_async();
    optimizer.step(context);
    ASSERT_TRUE(is_one_whole_number(fetched.wait().detach()));
  }
}

TEST_F(Values, CallsDrawNumbersThatFollowFromTheCallersSeedWhateverElseRuns) {
  const auto drawn_after = [](int others) {
    for (int i = 0; i < others; ++i) rpc::call<draw>(1);
    manual_seed(7);
    return stack({rpc::call<draw>(1), rpc::call<draw>(1), rpc::call<draw>(2), draw()});
  };
  const Tensor drawn = drawn_after(0);
  EXPECT_TRUE(same_bits(drawn_after(3), drawn));
  const auto numbers = drawn.to_vector<float>();
  EXPECT_EQ(std::set(numbers.begin(), numbers.end()).size(), numbers.size());
}

TEST(Ranks, DrawNumbersThatDifferAndRepeatUnlessTheyAreSeeded) {
  const auto lines_of = [](const std::string& mode) {
    Process program("/proc/self/exe", {"worker", mode, "--world-size", "3"});
    EXPECT_EQ(program.wait(), 0) << program.err();
    std::set<std::string> lines;
    std::istringstream text(program.out());
    for (std::string line; std::getline(text, line);) lines.insert(line);
    return lines;
  };
  const std::set lines = lines_of("drawing");
  EXPECT_EQ(lines.size(), 3);
  EXPECT_EQ(lines_of("drawing"), lines);
  EXPECT_EQ(lines_of("seeded").size(), 1);
}

}  // namespace
}  // namespace troupe::test
