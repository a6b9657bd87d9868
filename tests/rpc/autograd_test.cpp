#include <atomic>
#include <csignal>
#include <thread>

#include "troupe/pipeline/chain.hpp"
#include "troupe/pipeline/pipe.hpp"
#include "troupe/tensor/nn.hpp"
#include "workers.hpp"

namespace troupe::test {
namespace {

using Autograd = Workers;

Tensor leaf(const Shape& shape = {3, 3}) { return randn(shape).requires_grad_(); }

const Tensor& leaf_of(const autograd::Edge& edge) {
  return dynamic_cast<const autograd::Accumulator&>(*edge.node).leaf();
}

/// sin, on this worker and on each of the next `hops`.
Tensor sines(const Tensor& x, int hops) {
  return hops == 0 ? sin(x) : rpc::call<sines>(neighbour(), sin(x), hops - 1);
}

Tensor with_backward_that(const Tensor& x, const std::string& action) {
  return autograd::record("odd", {x}, x.detach().clone(),
                          [action](const Tensor& grad, autograd::Needs) -> autograd::Gradients {
                            if (action == "throws") throw std::domain_error("no slope here");
                            if (action == "waits") {
                              rpc::call<open_gate>(0);
                              await_gate();
                            }
                            return {grad};
                          });
}

Tensor as_parameter(const Tensor& values) { return values.detach().clone().requires_grad_(); }
Tensor gradient_of(const Tensor& parameter) { return rpc::Context::current().gradient(parameter); }
Tensor look_up(const Tensor& table, const Tensor& ids) { return embedding(ids, table); }
uint64_t context_id() { return rpc::Context::current().id(); }

void hold_a_context_open() {
  const rpc::ContextScope context;
  rpc::call<sines>(neighbour(), leaf(), 1);
  rpc::call<open_gate>(0);
  await_gate();
}

Model make_head() {
  Model model;
  model.add<nn::Linear>("up", 4, 8);
  model.add<nn::Apply>("tanh", static_cast<Tensor (*)(const Tensor&)>(tanh));
  model.add<nn::Linear>("down", 8, 2);
  return model;
}

const AtStart register_autograd([] {
  rpc::register_function<sines>("sines");
  rpc::register_function<with_backward_that>("with_backward_that");
  rpc::register_function<as_parameter>("as_parameter");
  rpc::register_function<gradient_of>("gradient_of");
  rpc::register_function<look_up>("look_up");
  rpc::register_function<context_id>("context_id");
  rpc::register_function<hold_a_context_open>("hold_a_context_open");
  register_model("head", make_head);
});

void expect_local_gradients(const rpc::Context& context, const Tensor& local_loss,
                            const Tensors& leaves) {
  for (size_t i = 0; const Tensor& expected : autograd::grad(local_loss, leaves)) {
    const Tensor& x = leaves[i++];
    ASSERT_EQ(context.gradient(x).defined(), expected.defined());
    if (expected.defined()) {
      EXPECT_TRUE(close(context.gradient(x), expected));
    }
    EXPECT_FALSE(x.grad().defined());
  }
}

TEST_ON_EVERY_WORKER(Autograd, ARemoteAddLeavesOneSendWithBothAccumulators) {
  const Tensors operands{leaf(), leaf()};
  const rpc::ContextScope context;
  rpc::call<add>(neighbour(), operands[0], operands[1]);
  EXPECT_EQ(rpc::Context::current().id(), context.id());
  EXPECT_EQ(rpc::call<context_id>(neighbour()), context.id());
  const auto sends = rpc::Context::current().sends();
  ASSERT_EQ(sends.size(), 1);
  const std::vector<autograd::Edge>& edges = sends[0]->node().next_edges();
  ASSERT_EQ(edges.size(), 2);
  for (int i = 0; i < 2; ++i) {
    EXPECT_TRUE(leaf_of(edges[i]).is(operands[i]));
    EXPECT_EQ(edges[i].output, 0);
  }
}

TEST_ON_EVERY_WORKER(Autograd, ASendHasANullEdgeForEachConstant) {
  Tensors parts;
  for (int i = 0; i < 10; ++i) parts.push_back(randn({3}).requires_grad_(i % 2 == 0));
  const rpc::ContextScope context;
  EXPECT_TRUE(same_bits(rpc::call(neighbour(), "stack", {parts}).as<Tensor>(), stack(parts)));
  const std::vector<autograd::Edge>& edges = context.sends().at(0)->node().next_edges();
  ASSERT_EQ(edges.size(), 10);
  for (int i = 0; i < 10; ++i)
    EXPECT_TRUE(i % 2 == 0 ? leaf_of(edges[i]).is(parts[i]) : !edges[i].node);
}

TEST_F(Autograd, AContextEndsEverywhereWithItsScope) {
  uint64_t id = 0;
  std::optional<rpc::Context> copy;
  {
    const rpc::ContextScope context;
    id = context.id();
    copy = rpc::Context::find(id);
    rpc::call<sines>(1, leaf(), 2);
    EXPECT_EQ(rpc::call<rpc::census>(3).contexts, 1);
  }
  EXPECT_ERROR(rpc::Context::find(id), Error, fmt::format("no autograd context {}", id));
  EXPECT_ERROR(rpc::Context::current(), Error, "no current autograd context");
  EXPECT_ERROR(copy->gradient(leaf()), Error, "it has ended");
  EXPECT_TRUE(all_is_released());
}

TEST_F(Autograd, AContextEndsEvenIfItsCallsOutliveIt) {
  std::vector<rpc::Future<Tensor>> late;
  for (int i = 0; i < 200; ++i) {
    const rpc::ContextScope context;
    late.push_back(rpc::call_async<sines>(1, leaf(), 5));
  }
  rpc::wait_all(late);
  EXPECT_TRUE(all_is_released());
}

TEST_ON_EVERY_WORKER(Autograd, HopsDiamondsAndCallsToSelfGiveLocalGradients) {
  const Tensor x = leaf();
  const Tensor y = leaf();
  const auto check = [&](const std::function<Tensor()>& remote, const Tensor& local) {
    const rpc::ContextScope context;
    context.backward({sum(remote())});
    expect_local_gradients(context, sum(local), {x, y});
  };
  check([&] { return rpc::call<matmul>(neighbour(), x, y); }, matmul(x, y));
  check([&] { return rpc::call<sines>(neighbour(), x * y, 2); }, sin(sin(sin(x * y))));
  check([&] { return rpc::call<sines>(neighbour(3), x, 1); }, sin(sin(x)));
  check([&] { return rpc::call<mul>(rpc::self(), x, y); }, x * y);
  check(
      [&] {
        const Tensor top = x * y;
        return rpc::call<mul>(neighbour(3), rpc::call<sin>(neighbour(1), top),
                              rpc::call<cos>(neighbour(2), top));
      },
      sin(x * y) * cos(x * y));
  check([&] { return rpc::remote<mul>(neighbour(), x, y).remote<sin>().fetch(); }, sin(x * y));
  check(
      [&] {
        return rpc::call_async<sin>(neighbour(), x)
            .then([&](const Tensor& s) { return rpc::call_async<mul>(neighbour(2), s, y); })
            .wait();
      },
      sin(x) * y);
}

TEST_F(Autograd, EachNodeRunsOnceHoweverManyDiamondsFollowIt) {
  const Tensor x = leaf();
  std::atomic<int> runs = 0;
  const rpc::ContextScope context;
  Tensor y = autograd::record("count", {x}, x.detach().clone(),
                              [&](const Tensor& grad, autograd::Needs) -> autograd::Gradients {
                                ++runs;
                                return {grad};
                              });
  for (int i = 0; i < 30; ++i) y = rpc::call<mul>(1, y, 0.5) + rpc::call<mul>(2, y, 0.5);
  context.backward({sum(y)});
  EXPECT_EQ(runs, 1);
  EXPECT_TRUE(same_bits(context.gradient(x), ones({3, 3})));
}

TEST_F(Autograd, SeveralRootsAddUpAndUnusedResultsHoldNothingUp) {
  const Tensor x = leaf();
  const Tensor unused = leaf();
  const rpc::ContextScope context;
  rpc::call<sines>(1, unused, 2);
  const rpc::Future<void> running = rpc::call_async<await_gate>(2);
  const rpc::Future<Tensor> racing = rpc::call_async<sines>(3, x, 6);
  EXPECT_ERROR(rpc::call<matmul>(3, x, ones({7})), ShapeError, "matmul");
  context.backward({sum(rpc::call<sin>(1, x)), sum(rpc::call<exp>(2, x)), mean(x)});
  expect_local_gradients(context, sum(sin(x)) + sum(exp(x)) + mean(x), {x, unused});
  rpc::call<open_gate>(2);
}

TEST_F(Autograd, ConcurrentContextsAreIndependent) {
  const Tensor x = leaf();
  std::vector<std::jthread> threads;
  threads.reserve(24);
  for (int i = 0; i < 24; ++i) {
    threads.emplace_back([&, i] {
      const rpc::ContextScope context;
      context.backward({sum(rpc::call<sines>(i % 4, x * i, 2))});
      expect_local_gradients(context, sum(sin(sin(sin(x * i)))), {x});
    });
  }
}

TEST_F(Autograd, ARetainedGraphAccumulatesAndAFreedOneSaysSo) {
  const Tensor x = leaf();
  const rpc::ContextScope context;
  const Tensor loss = sum(rpc::call<sines>(1, x, 1));
  context.backward({loss}, true);
  context.backward_async({loss}).wait();
  expect_local_gradients(context, 2 * sum(sin(sin(x))), {x});
  EXPECT_ERROR(context.backward({loss}), Error, "retain_graph");
}

TEST_F(Autograd, GradientsAreNeverStrandedUnseen) {
  const Tensor x = leaf();
  const Tensor outside = rpc::call<sin>(1, x);
  EXPECT_ERROR(sum(outside + x).backward(), Error, "outside any context");
  const rpc::ContextScope outer;
  EXPECT_ERROR(outer.backward({sum(rpc::call<sin>(2, outside) + x)}), Error, "outside any context");
  const Tensor y = rpc::call<sin>(1, x);
  EXPECT_ERROR(sum(y).backward(), Error, "only that context's backward");
  const rpc::ContextScope inner;
  EXPECT_ERROR(inner.backward({sum(y)}), Error, "only that context's backward");
  EXPECT_ERROR(inner.backward({x}), ShapeError, "not one element");
  EXPECT_ERROR(inner.backward({ones({})}), Error, "nothing that needs a gradient");
}

TEST_F(Autograd, ARemoteBackwardThatThrowsNamesItsWorkerAndTheContextGoesOn) {
  const Tensor x = leaf();
  const rpc::ContextScope context;
  const Tensor y = rpc::call<sines>(1, rpc::call<with_backward_that>(2, x, "throws"), 2);
  EXPECT_ERROR(context.backward({sum(y)}), std::domain_error, "worker2: ");
  context.backward({sum(rpc::call<sines>(1, x, 1))});
  expect_local_gradients(context, sum(sin(sin(x))), {x});
}

TEST_F(Autograd, AWorkerThatDiesInBackwardIsNamed) {
  {
    const rpc::ContextScope context;
    const Tensor y = rpc::call<sin>(1, rpc::call<with_backward_that>(2, leaf(), "waits"));
    const rpc::Future<void> pass = context.backward_async({sum(y)});
    await_gate();
    EXPECT_FALSE(pass.is_ready());
    strike(2, SIGKILL);
    EXPECT_ERROR(pass.wait(), NodeError, "worker2 is lost");
  }
  EXPECT_TRUE(all_is_released());
}

TEST_F(Autograd, TheContextsOfADeadCreatorAreReclaimed) {
  rpc::call_async<hold_a_context_open>(1);
  await_gate();
  for (const int rank : {2, 3}) EXPECT_EQ(rpc::call<rpc::census>(rank).contexts, 1);
  strike(1, SIGKILL);
  EXPECT_TRUE(all_is_released());
}

TEST_F(Autograd, TheDistributedOptimizerEqualsTheLocalOne) {
  const Tensors local{leaf(), leaf(), leaf(), leaf()};
  const std::vector remote{
      rpc::remote<as_parameter>(1, local[0]), rpc::remote<as_parameter>(2, local[1]),
      rpc::share(as_parameter(local[2])), rpc::remote<as_parameter>(1, local[3])};
  const optim::AdamW rule{.lr = 0.1};
  optim::Optimizer reference(local, rule);
  const rpc::Optimizer optimizer(remote, rule);
  for (int step = 0; step < 5; ++step) {
    const Tensor x = randn({3, 3});
    reference.zero_grad();
    sum(matmul(local[0], x) * local[1] * local[2]).backward();
    reference.set_lr(0.1 / (step + 1));
    reference.step();

    const rpc::ContextScope context;
    context.backward({sum(remote[0].call<matmul>(x) * remote[1].fetch() * *remote[2].local())});
    optimizer.step(context, 0.1 / (step + 1));
  }
  for (size_t i = 0; i < local.size(); ++i)
    EXPECT_TRUE(same_bits(remote[i].fetch(), local[i])) << i;
}

TEST_F(Autograd, TheDistributedMuonEqualsTheLocalOne) {
  const Tensors local{leaf(), leaf({3})};
  const std::vector remote{rpc::remote<as_parameter>(1, local[0]),
                           rpc::remote<as_parameter>(2, local[1])};
  const optim::Muon rule{.lr = 0.1, .ns_steps = 3, .adamw = {.lr = 0.01}};
  optim::Optimizer reference(local, rule);
  const rpc::Optimizer optimizer(remote, rule);
  for (int step = 0; step < 3; ++step) {
    const Tensor x = randn({3, 3});
    reference.zero_grad();
    sum(matmul(local[0], x) * local[1]).backward();
    reference.set_lr(0.1 / (step + 1));
    reference.step();

    const rpc::ContextScope context;
    context.backward({sum(remote[0].call<matmul>(x) * remote[1].fetch())});
    optimizer.step(context, 0.1 / (step + 1));
  }
  for (size_t i = 0; i < local.size(); ++i)
    EXPECT_TRUE(same_bits(remote[i].fetch(), local[i])) << i;
}

TEST_F(Autograd, SortedValuesCarryTheirGradientBack) {
  const Tensor x = leaf();
  const rpc::ContextScope context;
  const Sorted top = rpc::call<topk>(1, x, 1, -1, true);
  EXPECT_TRUE(same_bits(top.indices, argmax(x, 1, true)));
  context.backward({sum(rpc::call(1, "pad", {top.values, std::vector{1, 1}}).as<Tensor>())});
  EXPECT_TRUE(equal(context.gradient(x), one_hot(argmax(x, 1), 3)));
  EXPECT_TRUE(
      same_bits(rpc::call(1, "einsum", {"ii", Tensors{x}}).as<Tensor>(), einsum("ii", {x})));
}

TEST_F(Autograd, ARemoteTableFeedsAPipeWithOneBackwardOverBoth) {
  const Tensor table = leaf({10, 4});
  const rpc::Ref<Tensor> remote_table = rpc::remote<as_parameter>(1, table);
  const optim::SGD rule{.lr = 0.1};
  const rpc::Optimizer optimizer({remote_table}, rule);
  Cluster cluster({.nodes = {rpc::workers()[2].address, rpc::workers()[3].address}});
  Pipe pipe(cluster, "head", {.microbatches = 2, .optimizer = rule});

  Chain plain(make_head());
  Tensors parameters = plain.parameters();
  parameters.push_back(table);
  optim::Optimizer reference(parameters, rule);

  for (int step = 0; step < 3; ++step) {
    const Tensor ids = randint(0, 10, {6});
    reference.zero_grad();
    sum(square(plain.forward(look_up(table, ids)).tensor())).backward();
    reference.step();

    const rpc::ContextScope context;
    context.backward({sum(square(pipe.forward(remote_table.call<look_up>(ids)).tensor()))});
    EXPECT_TRUE(close(remote_table.call<gradient_of>(), table.grad(), 1e-4, 1e-5));
    optimizer.step(context);
    pipe.step();
  }
  const Tensor x = randn({2, 4});
  EXPECT_TRUE(close(remote_table.fetch(), table, 1e-4, 1e-5));
  EXPECT_TRUE(close(pipe.predict(x).tensor(), plain.forward(x).tensor(), 1e-4, 1e-5));
}

TEST_F(Autograd, TenThousandIterationsLeaveNothingBehind) {
  const Tensor x = leaf();
  const auto iterate = [&](int count) {
    for (int i = 0; i < count; ++i) {
      const rpc::ContextScope context;
      context.backward({sum(rpc::remote<sin>(1, x).fetch())});
    }
    EXPECT_TRUE(all_is_released());
    return std::array{heap_memory(), rpc::call<heap_memory>(1), memory_stats().in_use};
  };
  const auto early = iterate(2000);
  const auto late = iterate(8000);
  EXPECT_EQ(late[2], early[2]);
#ifndef __SANITIZE_ADDRESS__  // It holds freed memory back, and finds leaks by itself.
  for (const int worker : {0, 1})
    EXPECT_LT(late[worker] - early[worker], 1 << 19) << "64 bytes per iteration";
#endif
}

}  // namespace
}  // namespace troupe::test
