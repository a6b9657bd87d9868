// Groups, pools, timers, cancellation and backpressure.

#include "simulated.hpp"

namespace troupe::test {
namespace {

using Messaging = Simulated;
using testing::Each;
using testing::ElementsAre;

Tensor kibibytes(int64_t count, int value = 0) { return full({count << 10}, value, DType::u8); }

TEST_F(Messaging, AGroupBroadcastsScattersGathersAndReduces) {
  simulate([&] {
    const rpc::ActorGroup group = rpc::spawn_group<Puppet>("member", no_script).wait();
    EXPECT_THAT(group.gather<int>(where()).wait(), ElementsAre(0, 1, 2, 3));
    group.broadcast(increment());
    EXPECT_EQ(group.reduce<int>(increment(), std::plus()).wait(), 8);

    const int doubling = act([](Puppet&, const Tensor& x) { return 2 * x.item<int>(); }).script;
    std::vector<Act> parts;
    for (const int part : {5, 6, 7, 8}) parts.push_back({doubling, full({}, part)});
    EXPECT_THAT(group.scatter<int>(parts).wait(), ElementsAre(10, 12, 14, 16));
    EXPECT_ERROR(group.scatter(std::vector{no_op()}), InputError, "1 messages do not fit 4 actors");
    EXPECT_ERROR(rpc::spawn_group<Puppet>("member", no_script).wait(), InputError, "already");
  });
}

TEST_F(Messaging, MembersGetTensorsAndRandomNumbersOfTheirOwnInOrder) {
  simulate([&] {
    const rpc::ActorGroup group{
        {puppet_on(0), puppet_on(0), puppet_on(1), puppet_on(1), puppet_on(2), puppet_on(3)}};
    for (const int64_t size : {1, 1 << 16}) {
      const Tensor x = ones({size});
      group.broadcast(act(
          [](Puppet& self, const Tensor& own) { self.count = sum(own += 1).item<int64_t>(); }, x));
      x += 5;
      EXPECT_THAT(group.gather<int64_t>(increment()).wait(), Each(2 * size + 1));
    }
    const auto draws = group.gather<double>(act([](Puppet&) { return rand({}).item(); })).wait();
    EXPECT_EQ(std::set(draws.begin(), draws.end()).size(), group.size());
  });
}

TEST_F(Messaging, GradientsComeBackFromEveryMember) {
  simulate(
      [&] {
        const rpc::ActorGroup group = rpc::spawn_group<Puppet>("member", no_script).wait();
        const Tensor x = ones({1 << 15}).requires_grad_();
        const rpc::ContextScope context;
        const Act scale =
            act([](Puppet&, const Tensor& y) { return sum(y) * rpc::self().rank; }, x);
        context.backward({group.reduce<Tensor>(scale, std::plus()).wait()});
        EXPECT_TRUE(same_bits(context.gradient(x), 6 * ones({1 << 15})));
      },
      2);
}

TEST_F(Messaging, ABroadcastSurvivesTheDeathOfAWorkerThatPassesItOn) {
  options_.workers = 6;
  simulate(
      [&] {
        const rpc::ActorGroup group = rpc::spawn_group<Puppet>("member", no_script).wait();
        const auto sums = group.ask_each<int>(
            act([](Puppet&, const Tensor& x) { return x.numel(); }, kibibytes(100)));
        pass(1ms);
        const size_t victim = 1 + options_.seed % 5;
        simulation_->kill(static_cast<int>(victim));
        for (size_t i = 0; i < sums.size(); ++i) {
          sums[i].wait_for(1h);
          EXPECT_TRUE(sums[i].error() ? i == victim : sums[i].wait() == 100 << 10) << i;
        }
      },
      40);
}

TEST_F(Messaging, APoolGivesAFastMemberMoreAndOutlivesADeadOne) {
  simulate([&] {
    const rpc::ActorPool pool({{puppet_on<BlockingPuppet>(1), puppet_on<BlockingPuppet>(2),
                                puppet_on<BlockingPuppet>(3)}});
    const Act work = act([](Puppet&) {
      pass(rpc::self().rank == 1 ? 100ms : 900ms);
      return rpc::self().rank;
    });
    std::vector<rpc::Future<int>> answers(40);
    for (auto& answer : answers) answer = pool.ask<int>(work);
    pass(500ms);
    simulation_->kill(3);
    const std::vector<int> ranks = rpc::wait_all(answers);
    EXPECT_GE(std::ranges::count(ranks, 1), 35);
    EXPECT_GE(std::ranges::count(ranks, 2), 3);
    EXPECT_ERROR(pool.ask(crash()).wait(), rpc::RemoteError, "it has stumbled");
    simulation_->kill(1);
    simulation_->kill(2);
    EXPECT_THROW(pool.ask(work).wait(), Error);
  });
}

TEST_F(Messaging, AnAskTimesOutOrIsCancelledAndTheActorLivesOn) {
  simulate([&] {
    const rpc::ActorHandle actor = puppet_on<BlockingPuppet>(1);
    const auto start = rpc::now();
    const rpc::Future<void> slow = actor.ask(sleep_for(10s), {.timeout = 2s});
    const rpc::Future<int> unwanted = actor.ask<int>(increment());
    EXPECT_EQ(rpc::when_any(slow, rpc::timer(1s)).wait(), 1);
    unwanted.cancel();
    EXPECT_THROW(unwanted.wait(), rpc::CancelledError);
    EXPECT_ERROR(slow.wait(), rpc::TimeoutError, "'test.act' timed out");
    EXPECT_LT(rpc::now() - start, 2010ms);
    EXPECT_EQ(actor.ask<int>(increment()).wait(), 1);
    EXPECT_ERROR(rpc::when_any(std::vector<rpc::Future<int>>()), InputError, "no futures");
  });
}

TEST_F(Messaging, TimersRunOnTheActorUntilCancelledAndDoNotHoldUpJoin) {
  simulate(
      [&] {
        const rpc::ActorHandle actor = puppet_on(1);
        actor
            .ask(act([](Puppet& self) {
              const rpc::Future<void> ticks = self.run_every(1s, [&] { ++self.count; });
              self.run_after(5500ms, [ticks] { ticks.cancel(); });
              self.run_after(2s, [&] { self.count = -100; }).cancel();
              self.run_every(10ms, [] { rpc::call_async<gate_is_open>(2); });
              self.run_every(1ms, [] {});
            }))
            .wait();
        pass(8s);
        EXPECT_EQ(actor.ask<int>(increment()).wait(), 6);
        const rpc::ActorHandle other = puppet_on(2);
        other.send(act([](Puppet& self) { self.run_every(1s, [] { throw Error("it rang"); }); }));
        EXPECT_EQ(other.ended().wait(), "it rang");
      },
      2);
  EXPECT_LT(result_.time, 10s);
}

struct Backpressure : Simulated {
  Backpressure() {
    options_.worker_options.mailbox_bytes = 64 << 10;  // Four of the messages below.
    options_.worker_options.spill_folder = folder_.path();
  }

  TempDir folder_;
};

TEST_F(Backpressure, ReachesThroughAChainOfHandlersToItsSource) {
  simulate(
      [&] {
        const rpc::ActorHandle sink = puppet_on<BlockingPuppet>(3, "sink");
        const rpc::ActorHandle relay = puppet_on(2, "relay");
        const rpc::ActorHandle source = puppet_on(1, "source");
        int consumed = 0;
        int most_ahead = 0;
        const Act consume = act([&](Puppet&) { pass(900ms), ++consumed; }, kibibytes(11));
        const Act pass_on = act([=](Puppet&) { sink.send(consume); }, kibibytes(11));
        Act produce;
        produce = act([&](Puppet& self) {
          relay.send(pass_on);
          most_ahead = std::max(most_ahead, static_cast<int>(++self.count) - consumed);
          if (self.count < 100) self.handle().send(produce);
        });
        source.send(produce);
        pass(30s);
        EXPECT_EQ(status_of("source").state, "paused");
        EXPECT_EQ(status_of("sink").messages, 3);
        while (consumed < 100) pass(1s);
        EXPECT_LE(most_ahead, 10);
      },
      2);
}

TEST_F(Backpressure, APoolHoldsItsSenderBackToo) {
  simulate(
      [&] {
        const rpc::ActorPool pool({{puppet_on<BlockingPuppet>(1), puppet_on<BlockingPuppet>(2)}});
        const Act nap = sleep_for(500ms, kibibytes(11));
        std::vector<rpc::Future<void>> answers;
        answers.reserve(40);
        for (int sent = 1; sent <= 40; ++sent) {
          answers.push_back(pool.ask(nap));
          EXPECT_LE(sent - std::ranges::count_if(answers, &rpc::AnyFuture::is_ready), 2 + 4);
        }
        rpc::wait_all(answers);
      },
      2);
}

TEST_F(Backpressure, WhatOneHandlerSendsBeyondItWaitsInAFileAndKeepsItsOrder) {
  simulate(
      [&] {
        const rpc::ActorHandle sink = puppet_on<BlockingPuppet>(2);
        std::vector<int> arrived;
        const int note = act([&](Puppet&, const Tensor& x) {
                           arrived.push_back(x.to_vector<uint8_t>().back());
                           pass(10ms);
                         }).script;
        const rpc::ActorHandle source = puppet_on(1);
        const int64_t before = memory_stats().in_use;
        source
            .ask(act([&](Puppet&) {
              for (int i = 0; i < 200; ++i) sink.send(Act{note, kibibytes(11, i)});
              EXPECT_LT(memory_stats().in_use - before, 200 << 10);
            }))
            .wait();
        source.ask(act([&](Puppet&) { return sink.ask(no_op()); })).wait();
        ASSERT_EQ(arrived.size(), 200);
        for (int i = 0; i < 200; ++i) EXPECT_EQ(arrived[i], i);
        EXPECT_TRUE(std::filesystem::is_empty(folder_.path()));
      },
      2);
}

TEST_F(Backpressure, AFolderThatTakesNoFileIsAnErrorOfTheSend) {
  options_.worker_options.spill_folder = folder_ / "absent";
  simulate(
      [&] {
        const rpc::ActorHandle sink = puppet_on(2);
        const Act large{no_op().script, kibibytes(11)};
        const Act flood = act([&](Puppet&) {
          for (int i = 0; i < 100; ++i) sink.send(large);
        });
        EXPECT_ERROR(puppet_on(1).ask(flood).wait(), Error, "absent: No such file");
      },
      1);
}

TEST_F(Backpressure, FullMailboxesInACycleDoNotDeadlock) {
  for (const int length : {1, 2, 3}) {
    for (const bool blocks : {false, true}) {
      simulate(
          [&] {
            std::vector<rpc::ActorHandle> ring;
            ring.reserve(length);
            for (int i = 0; i < length; ++i)
              ring.push_back(blocks ? puppet_on<BlockingPuppet>(i) : puppet_on(i));
            // Each message makes two, for seven generations.
            int handled = 0;
            int script = 0;
            script =
                act([&](Puppet&, const Tensor& x) {
                  ++handled;
                  const int age = x.to_vector<uint8_t>()[0];
                  for (int i = 0; i < 2 && age < 7; ++i)
                    ring[(rpc::self().rank + 1) % length].send(Act{script, kibibytes(11, age + 1)});
                }).script;
            for (const rpc::ActorHandle& actor : ring) actor.send(Act{script, kibibytes(11)});
            pass(900ms);
            EXPECT_EQ(handled, length * 255) << length;
          },
          2);
    }
  }
}

TEST_F(Backpressure, AnActorThatBlocksOnItsPausedSenderGetsItsAnswer) {
  simulate(
      [&] {
        const rpc::ActorHandle source = puppet_on(1);
        const rpc::ActorHandle sink = puppet_on<BlockingPuppet>(2);
        const Act ask_back = act([&](Puppet&) { source.ask(increment()).wait(); }, kibibytes(11));
        source.send(act([&](Puppet&) {
          for (int i = 0; i < 10; ++i) sink.send(ask_back);
        }));
        pass(500ms);
        EXPECT_EQ(source.ask<int>(increment()).wait(), 11);
      },
      2);
}

TEST_F(Backpressure, ADeadlockThroughAThirdActorEndsButASlowSinkStillHoldsItsSourceBack) {
  simulate(
      [&] {
        const rpc::ActorHandle source = puppet_on(1);
        const rpc::ActorHandle sink = puppet_on<BlockingPuppet>(2);
        const rpc::ActorHandle third = puppet_on(3);
        const Act forward = act([&](Puppet&) { return source.ask(increment()); });
        const Act ask_around = act([&](Puppet&) { third.ask(forward).wait(); }, kibibytes(11));
        source.send(act([&](Puppet&) {
          for (int i = 0; i < 6; ++i) sink.send(ask_around);
        }));
        pass(10s);
        EXPECT_EQ(source.ask<int>(increment()).wait(), 7);

        const rpc::ActorHandle slow = puppet_on<BlockingPuppet>(2);
        const Act nap = sleep_for(3s, kibibytes(11));
        int sent = 0;
        const rpc::Future<void> ticks = source.ask(act(
            [&](Puppet& self) { return self.run_every(10ms, [&] { slow.send(nap), ++sent; }); }));
        pass(300s);
        EXPECT_LT(sent, 100 + 15);
        source.kill();
        slow.kill();
        EXPECT_THROW(ticks.wait(), rpc::ActorError);
      },
      1);
}

TEST_F(Backpressure, AStreamRunsOnlyAMailboxAheadAndItsActorStaysResponsive) {
  simulate(
      [&] {
        const rpc::ActorHandle source = puppet_on(1);
        const rpc::ActorHandle sink = puppet_on<BlockingPuppet>(2);
        const auto stream = [&](const Act& item) {
          return source.ask(act([=](Puppet& self) {
            return self.stream_to(sink, [=, &self] {
              return ++self.count <= 50 ? std::optional(item) : std::nullopt;
            });
          }));
        };
        const auto start = rpc::now();
        const rpc::Future<void> done = stream(sleep_for(1s, kibibytes(11)));
        pass(10500ms);
        EXPECT_EQ(
            source.ask<int>(act([](Puppet& self) { return self.count; }), {.timeout = 20ms}).wait(),
            15);
        done.wait();
        EXPECT_GE(rpc::now() - start, 50s);
        source.send(act([](Puppet& self) { self.count = 0; }));
        EXPECT_ERROR(stream(crash()).wait(), Error, "it has stumbled");
      },
      2);
}

TEST_F(Backpressure, JoinSaysWhatItWaitsFor) {
  simulate([&] { puppet_on<BlockingPuppet>(1, "sloth").send(sleep_for(30s)); }, 1);
  EXPECT_THAT(
      result_.log,
      ElementsAre(HasSubstr("join waits on worker0 for the actor 'sloth' to take 1 message")));
  EXPECT_GT(result_.time, 30s);
}

}  // namespace
}  // namespace troupe::test
