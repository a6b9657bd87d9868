#include "troupe/pipeline/skip.hpp"

#include "models.hpp"
#include "support/expect.hpp"

namespace troupe::test {
namespace {

/// Runs `body` as a layer with these declarations.
void as_layer(SkipTracker& tracker, const Skips& declared, const std::function<void()>& body) {
  tracker.run(declared, [&] {
    body();
    return 0;
  });
}

TEST(Skip, TrackerHoldsATensorFromItsStashToItsPop) {
  SkipTracker tracker;
  const Tensor x = full({}, 42);
  EXPECT_EQ(tracker.size(), 0);
  const Tensor doubled = tracker.run({.stashes = {"foo"}}, [&] {
    stash("foo", x);
    return 2 * x;
  });
  EXPECT_EQ(doubled.item(), 84);
  EXPECT_EQ(tracker.size(), 1);
  {
    SkipTracker inner;
    EXPECT_ERROR(as_layer(inner, {.pops = {"foo"}}, [] { pop("foo"); }), Error,
                 "nothing was stashed as 'foo'");
  }
  EXPECT_EQ(tracker.run({.pops = {"foo"}}, [] { return pop("foo"); }).item(), 42);
  EXPECT_EQ(tracker.size(), 0);
}

TEST(Skip, LayerMustDoJustWhatItDeclared) {
  SkipTracker tracker;
  EXPECT_ERROR(as_layer(tracker, {.stashes = {"foo"}}, [] {}), Error, "did not stash 'foo'");
  EXPECT_ERROR(as_layer(tracker, {.pops = {"foo"}}, [] {}), Error, "did not pop 'foo'");
  EXPECT_ERROR(as_layer(tracker, {}, [] { stash("foo", {}); }), Error, "did not declare 'foo'");
  EXPECT_ERROR(as_layer(tracker, {}, [] { pop("foo"); }), Error, "did not declare 'foo'");
}

TEST(Skip, NamespacesAreIndependentAndNullPassesThroughAPipeline) {
  const auto stashing = [](const Tensor& value) {
    return [value](const Batch& x) { return stash("foo", value), x; };
  };
  const auto popping = [](const Batch& x) {
    const Tensor popped = pop("foo");
    return popped.defined() ? 10 * x.tensor() + popped : -x.tensor();
  };
  Model model;
  model.add<Lambda>("stash a", stashing(full({1}, 2))).skips.stashes = {"a/foo"};
  model.add<Lambda>("stash b", stashing({})).skips.stashes = {"b/foo"};
  model.add<Lambda>("pop a", popping).skips.pops = {"a/foo"};
  model.add<Lambda>("pop b", popping).skips.pops = {"b/foo"};
  EXPECT_EQ(Chain(model).forward(ones({1})).tensor().item(), -12);
  Cluster cluster = threads_for(4);
  EXPECT_EQ(Pipe(cluster, registered(model)).predict(ones({1})).tensor().item(), -12);
}

TEST(Skip, EveryFaultyDeclarationIsListedWhenThePipeIsBuilt) {
  Net net = Net::mlp({2, 2, 2, 2});
  net.units[0].stashes = {"unused", "twice", "fine"};
  net.units[0].pops = {"early"};
  net.units[1].stashes = {"twice", "early"};
  net.units[2].pops = {"twice", "absent", "fine"};
  Cluster cluster = threads_for(1);
  EXPECT_ERROR(
      Pipe(cluster, {"net", net}), InputError,
      "but 'absent' is stashed by no layer, and popped by l2; 'early' is stashed by l1, and "
      "popped by l0; 'twice' is stashed by l0 and l1, and popped by l2; 'unused' is stashed "
      "by l0, and popped by no layer");
}

TEST(Skip, GoesDirectlyFromTheFirstProcessToTheFourthAndIsFreed) {
  constexpr int64_t wide = 1 << 16;
  constexpr int64_t skip_bytes = 2 * wide * 4;  // Of one microbatch.
  Net net = Net::mlp({3, wide, 1, 3, 3, 3, 3, 3, 3, 2});
  net.units[0].stashes = {"far"};
  net.units[8].pops = {"far"};
  Cluster cluster({.stages = 4});
  const Example batch{randn({6, 3}), randn({6, 2})};

  PipeOptions options = plain_options(3);
  options.balance = {2, 2, 2, 3};
  Pipe pipe(cluster, {"net", net}, options);
  pipe.train_step(batch.input, batch.target);
  const std::vector<MemoryStats> memory = pipe.memory();
  EXPECT_LT(std::max(memory[1].peak, memory[2].peak), skip_bytes / 8) << "the stages between";
  EXPECT_GT(memory[3].peak, skip_bytes);
  EXPECT_LT(memory[3].in_use, skip_bytes / 8);

  net.units[0].out = net.units[1].in = 5;
  each_schedule_and_mode(plain_options(3), [&](const PipeOptions& each) {
    expect_pipelined_equals_plain(cluster, {"net", net}, each, {batch});
  });
}

}  // namespace
}  // namespace troupe::test
