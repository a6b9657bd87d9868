#include "simulated.hpp"

namespace troupe::test {
namespace {

using Rejoining = Simulated;
using State = rpc::Worker::State;

std::tuple<int, State, int> next_change(const rpc::WorkerEvents& events) {
  const rpc::Worker worker = events.next().wait();
  return {worker.rank, worker.state, worker.restarts};
}

TEST_F(Rejoining, AWorkerReturnsUnderItsRankAndAllReachIt) {
  simulate([&] {
    const rpc::WorkerEvents events;
    const rpc::Ref<Tensor> old = rpc::remote<neg>(2, ones({}));
    old.fetch();
    simulation_->kill(2);
    EXPECT_EQ(next_change(events), std::tuple(2, State::lost, 0));
    EXPECT_ERROR(rpc::call<gate_is_open>(2), NodeError, "worker2 is lost");
    EXPECT_EQ(rpc::live_workers().size(), 3);
    EXPECT_EQ(next_change(events), std::tuple(2, State::up, 1));

    for (const int rank : {1, 3})
      puppet_on(rank).ask(act([](Puppet&) { return rpc::call_async<gate_is_open>(2); })).wait();
    EXPECT_ERROR(old.fetch(), NodeError, "the object is gone");
    EXPECT_EQ(rpc::remote<neg>(2, ones({})).fetch().item(), -1);
  });
}

TEST_F(Rejoining, ABackwardPassDoesNotTakeASuccessorForTheWorkerThatHadTheGraph) {
  simulate(
      [&] {
        const rpc::WorkerEvents events;
        const Tensor x = ones({}).requires_grad_();
        const rpc::ContextScope context;
        const Tensor y = rpc::call<square>(1, x);
        simulation_->kill(1);
        while (!events.next().wait().is_live()) {
        }
        EXPECT_ERROR(context.backward({y}), NodeError, "has been started again");
      },
      2);
}

TEST_F(Rejoining, ALossThatNothingMakesUpForFailsTheJob) {
  options_.worker_options.restarts = 1;
  expected_failure_ = "worker1 is lost";
  simulate([&] {
    simulation_->kill(1);
    pass(1s);
    EXPECT_EQ(rpc::workers()[1].restarts, 1);
    simulation_->kill(1);
  });
}

TEST_F(Rejoining, AWorkerThatReturnsBeforeItIsMissedWaitsForItsRank) {
  options_.worker_options.restarts = 0;
  simulate([&] {
    const rpc::WorkerEvents events;
    simulation_->isolate(1);
    simulation_->start(1);
    EXPECT_EQ(next_change(events), std::tuple(1, State::lost, 0));
    EXPECT_EQ(next_change(events), std::tuple(1, State::up, 1));
  });
}

TEST_F(Rejoining, ACutLinkCostsOneOfItsEndsAndASilentWorkerNoOther) {
  simulate(
      [&] {
        simulation_->cut(1, 3);
        pass(30s);
        EXPECT_EQ(rpc::workers()[1].restarts + rpc::workers()[3].restarts, 1);
        simulation_->isolate(2);
        pass(30s);
        EXPECT_EQ(rpc::workers()[2].restarts, 1);
        EXPECT_EQ(rpc::workers()[1].restarts + rpc::workers()[3].restarts, 1);
        EXPECT_EQ(rpc::live_workers().size(), 4);
      },
      20);
}

TEST_F(Rejoining, TheGroupGrowsAndShrinksWithoutLosingAMessage) {
  simulate(
      [&] {
        const rpc::WorkerEvents events;
        EXPECT_EQ(rpc::add_worker().wait().name, "worker4");
        EXPECT_EQ(next_change(events), std::tuple(4, State::up, 0));
        const rpc::Child child = puppet<BlockingPuppet>("child").on({4});
        rpc::supervise("tree", {child}, {.max_restarts = 0}).wait();
        EXPECT_EQ(child.handle().ask<int>(where()).wait(), 4);

        const Act count = act([](Puppet& self) {
          pass(3ms);
          self.save_state(++self.count);
        });
        rpc::Future<void> gone;
        for (int i = 0; i < 100; ++i, pass(1ms)) {
          child.handle().send(count);
          if (i == 30) gone = rpc::remove_worker(4);
        }
        gone.wait();
        EXPECT_EQ(child.handle().ask<int>(increment()).wait(), 101);
        EXPECT_EQ(next_change(events), std::tuple(4, State::leaving, 0));
        EXPECT_EQ(next_change(events), std::tuple(4, State::left, 0));
        EXPECT_ERROR(rpc::call<gate_is_open>(4), NodeError, "worker4 has left");
        EXPECT_ERROR(rpc::remove_worker(0), InputError, "rank 0");
      },
      20);
  EXPECT_LT(result_.time, 2s);
}

TEST(Simulation, AStuckAppIsReportedWithItsSeedAndWhatItWaitsFor) {
  const rpc::Promise<void> never;
  const auto work = [&] {
    if (rpc::self().rank == 0)
      puppet_on(1, "mute").ask(act([&](Puppet&) { return never.future(); })).wait();
  };
  EXPECT_ERROR(Simulation({.seed = 7}).run(work), Error, "seed 7 is stuck");
  EXPECT_ERROR(Simulation({}).run(work), Error, "rank 0 waits for the call of the actor 'mute'");
  EXPECT_ERROR(Simulation({}).run([] { pass(2h); }), Error, "rank 2 has not finished its work");
  Simulation headless({});
  EXPECT_ERROR(headless.run([&] { headless.kill(0); }), InputError, "without rank 0");
  EXPECT_ERROR(Simulation({}).run([] { throw InputError("it is wrong"); }), InputError,
               "it is wrong");
}

TEST(Simulation, ABarrierHoldsEveryWorkerUntilTheLastHasCome) {
  std::vector<rpc::Duration> times;
  Simulation({}).run([&] {
    const auto start = rpc::now();
    pass(rpc::self().rank * 1min);
    rpc::barrier();
    times.emplace_back(std::chrono::round<std::chrono::minutes>(rpc::now() - start));
  });
  EXPECT_THAT(times, testing::ElementsAre(2min, 2min, 2min));
}

}  // namespace
}  // namespace troupe::test
