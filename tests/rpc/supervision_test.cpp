#include "rpc/supervision/restart_limit.hpp"
#include "simulated.hpp"

namespace troupe::test {
namespace {

using Supervision = Simulated;
using testing::ElementsAre;
using testing::IsEmpty;

TEST(RestartLimit, BacksOffUpToItsMaximumAndForgetsOldFailures) {
  const rpc::SupervisorOptions options{
      .max_restarts = 5, .within = 10s, .backoff = 100ms, .max_backoff = 300ms};
  rpc::RestartLimit limit;
  for (const auto delay : {0ms, 100ms, 200ms, 300ms, 300ms})
    EXPECT_EQ(limit.note_failure(rpc::Time(1s), options), delay);
  EXPECT_EQ(limit.note_failure(rpc::Time(10s), options), std::nullopt);
  EXPECT_EQ(limit.note_failure(rpc::Time(11s), options), 0ms);
}

TEST_F(Supervision, ACrashRestartsOneChildWhichKeepsItsHandleAndBacklog) {
  simulate([&] {
    const rpc::Child children = puppet("child").copies(2);
    rpc::supervise("tree", {children}).wait();
    const rpc::ActorHandle first = rpc::find_actor(0, "child-0").wait();
    EXPECT_EQ(first, children.group()[0]);
    children.group().gather(increment()).wait();

    first.send(crash());
    first.send(increment());
    first.send(increment());
    EXPECT_THAT(children.group().gather<int>(increment()).wait(), ElementsAre(3, 2));
    EXPECT_EQ(status_of("child-0").restarts, 1);
    EXPECT_EQ(status_of("child-1").restarts, 0);
    EXPECT_EQ(status_of("child-0").parent, status_of("tree").id);
  });
  EXPECT_THAT(result_.log,
              ElementsAre(HasSubstr("restarting the actor 'child-0': it has stumbled")));
}

TEST_F(Supervision, OneForAllEndsEveryChildBeforeItStartsThemInOrder) {
  simulate([&] {
    std::vector<std::string> starts;
    const int note = act([&](Puppet& self) {
                       starts.push_back(self.handle().name);
                       if (self.restart_count() == 1 && self.handle().name == "a") {
                         EXPECT_EQ(status_of("c").state, "restarting");
                       }
                     }).script;
    const rpc::Child b = puppet("b", note);
    const rpc::Child c = puppet<BlockingPuppet>("c", note);
    rpc::supervise("tree", {puppet("a", note), b, c}, {.restart = rpc::Restart::one_for_all})
        .wait();
    c.handle().ask(increment()).wait();
    c.handle().send(sleep_for(1h));
    pass(100ms);
    b.handle().send(crash());
    b.handle().ask(no_op()).wait();
    EXPECT_EQ(c.handle().ask<int>(increment()).wait(), 1);
    EXPECT_THAT(starts, ElementsAre("a", "b", "c", "a", "b", "c"));
  });
}

TEST_F(Supervision, AChildOfAKilledWorkerGoesOnElsewhereWithItsSavedState) {
  options_.worker_options.restarts = 0;
  simulate([&] {
    const rpc::Child child = puppet("child").on({2});
    const rpc::ActorHandle handle = child.handle();
    rpc::supervise("tree", {child}).wait();
    EXPECT_EQ(handle.ask<int>(where()).wait(), 2);
    handle.ask(act([](Puppet& self) { return self.save_state(self.count = 41); })).wait();
    const Act never = act([](Puppet&) { return rpc::timer(1h); });
    const rpc::Future<void> interrupted = handle.ask(never);
    const rpc::Future<int> retried = handle.ask<int>(
        act([](Puppet& self) { return self.then(rpc::timer(1s), [&] { return ++self.count; }); }),
        {.retries = 1});
    pass(100ms);

    simulation_->kill(2);
    EXPECT_ERROR(interrupted.wait(), NodeError, "worker2 is lost");
    EXPECT_EQ(retried.wait(), 42);
    EXPECT_NE(handle.ask<int>(where()).wait(), 2);
  });
}

TEST_F(Supervision, ChildrenSpreadOverTheWorkersAndAPinnedOneWaitsForItsOwn) {
  simulate([&] {
    const rpc::Child spread = puppet("spread").copies(4);
    const rpc::Child pinned = puppet("pinned").only_on({3});
    rpc::supervise("tree", {spread, pinned}).wait();
    EXPECT_THAT(spread.group().gather<int>(where()).wait(), ElementsAre(1, 2, 3, 0));
    simulation_->kill(3);
    EXPECT_EQ(pinned.handle().ask<int>(where(), {.retries = 1}).wait(), 3);
    EXPECT_EQ(rpc::workers()[3].restarts, 1);
  });
}

TEST_F(Supervision, TooManyRestartsEscalateAndTheRootsFailureIsTheJobs) {
  expected_failure_ =
      "the supervisor 'root' has given up: 'inner' has failed more often than its limit of 1";
  simulate([&] {
    const rpc::Child child = puppet("child");
    const rpc::Child sibling = puppet("sibling");
    const rpc::Child inner =
        rpc::supervisor("inner", {child, sibling}, {.max_restarts = 2, .backoff = 1s});
    const rpc::ActorHandle root = rpc::supervise("root", {inner}, {.max_restarts = 1}).wait();
    const auto start = rpc::now();
    for (int i = 0; i < 3; ++i) child.handle().send(crash());
    child.handle().ask(no_op()).wait();
    EXPECT_GT(rpc::now() - start, 1s);
    EXPECT_EQ(status_of("inner").restarts, 1);
    sibling.handle().ask(no_op()).wait();
    EXPECT_EQ(status_of("sibling").restarts, 1);

    for (int i = 0; i < 3; ++i) child.handle().send(crash());
    EXPECT_THROW(child.handle().ask(no_op()).wait(), rpc::ActorError);
    EXPECT_THAT(root.ended().wait(), testing::EndsWith("it has stumbled"));
    EXPECT_ERROR(sibling.handle().ask(no_op()).wait(), InputError, "its supervisor has ended");
    pass(1s);
    EXPECT_THAT(actor_names(), IsEmpty());
  });
}

TEST_F(Supervision, AConstructorThatAlwaysThrowsFailsTheStartAndFreesTheNames) {
  simulate([&] {
    EXPECT_ERROR(rpc::supervise("tree", {puppet("a"), puppet("b", crash().script)}).wait(),
                 rpc::ActorError, "it has stumbled");
    rpc::ActorHandle{0, "tree"}.ended().wait();
    rpc::supervise("tree", {puppet("a"), puppet("b")}).wait();
  });
}

TEST_F(Supervision, StoppingATreeDrainsItsChildrenLastFirstAndFreesTheNames) {
  simulate([&] {
    const rpc::Child children = puppet<BlockingPuppet>("child").copies(2);
    for (int round = 0; round < 2; ++round) {
      const rpc::ActorHandle tree = rpc::supervise("tree", {children}).wait();
      const rpc::Future<std::string> first = children.group()[0].ended();
      children.group()[1].send(sleep_for(1s));
      const rpc::Future<int> last = children.group()[1].ask<int>(increment());
      tree.stop();
      EXPECT_EQ(last.wait(), 1);
      EXPECT_FALSE(first.is_ready());
      EXPECT_EQ(tree.ended().wait(), "it was stopped");
      EXPECT_EQ(first.wait(), "it was stopped");
    }
  });
}

TEST_F(Supervision, AChildThatQuitsHasFinishedAndSoHasATreeOfSuch) {
  simulate([&] {
    const rpc::Child children = puppet("child").copies(2);
    const rpc::ActorHandle tree = rpc::supervise("tree", {children}).wait();
    children.group()[0].send(act([](Puppet& self) { self.quit(); }));
    EXPECT_EQ(children.group()[0].ended().wait(), "it quit");
    puppet_on(0, "child-0");
    children.group()[1].stop();
    EXPECT_EQ(tree.ended().wait(), "it quit");
  });
}

TEST_F(Supervision, MistakesInATreeAreNamed) {
  simulate(
      [&] {
        puppet_on(0, "taken");
        EXPECT_ERROR(rpc::supervise("tree", {puppet("a"), puppet("a")}), InputError,
                     "two actors are called 'a'");
        EXPECT_ERROR(rpc::supervise("tree", {puppet("taken")}), InputError, "'taken' already");
        EXPECT_ERROR(rpc::supervise("taken", {puppet("a")}), InputError, "'taken' already");
        EXPECT_ERROR(rpc::supervise("tree", {}, {.max_restarts = -1}), InputError,
                     "must not be negative");
        EXPECT_ERROR(puppet("a").copies(2).handle(), InputError, "use group()");
        rpc::supervise("tree", {puppet("a")}).wait();
        EXPECT_ERROR(puppet_on(0, "a"), InputError, "'a' already");
        EXPECT_ERROR(rpc::supervise("far", {puppet("b").only_on({9})}).wait(), rpc::ActorError,
                     "no worker that 'b' may run on");
      },
      1);
}

TEST_F(Supervision, OneForAllInterruptsASiblingThatWaitsForTheCulprit) {
  simulate([&] {
    const rpc::Child a = puppet<BlockingPuppet>("a");
    const rpc::Child b = puppet("b");
    rpc::supervise("tree", {a, b}, {.restart = rpc::Restart::one_for_all}).wait();
    const Act trip = act([&](Puppet& self) {
      if (self.restart_count() == 0) b.handle().send(crash());
      b.handle().ask(no_op()).wait();
      return self.restart_count();
    });
    EXPECT_EQ(a.handle().ask<int>(trip, {.retries = 1}).wait(), 1);
  });
}

TEST_F(Supervision, JoinWaitsForRestartsAndReportsATreeThatGivesUpMeanwhile) {
  expected_failure_ = "has given up";
  simulate(
      [&] {
        const int stumble = act([](Puppet& self) { self.handle().send(crash()); }).script;
        rpc::supervise("tree", {puppet("child", stumble)}, {.backoff = 1s, .max_backoff = 1s})
            .wait();
      },
      20);
  EXPECT_GT(result_.time, 4s);
}

TEST_F(Supervision, TheLossOfATreesOwnWorkerFailsTheJob) {
  options_.worker_options.restarts = 0;
  const SimulationResult result = simulation_.emplace(options_).run([&] {
    rpc::supervise("tree", {puppet("child")}).wait();
    if (rpc::self().rank != 0) return;
    pass(1s);
    simulation_->kill(1);
  });
  EXPECT_THAT(result.failures, ElementsAre(HasSubstr("worker1 is lost")));
}

TEST_F(Supervision, AConstructorMayFloodAndLinkWithASiblingThatStartsLater) {
  options_.worker_options.mailbox_bytes = 16 << 10;
  simulate([&] {
    const rpc::Child late = puppet("late", sleep_for(1s).script);
    const int greet = act([&](Puppet& self) {
                        if (self.restart_count() > 0) return;
                        for (int i = 0; i < 20; ++i) late.handle().send(increment());
                        self.link_with(late.handle());
                      }).script;
    rpc::supervise("tree", {puppet("early", greet), late}).wait();
    pass(1s);
    EXPECT_EQ(late.handle().ask<int>(increment()).wait(), 21);
    EXPECT_EQ(status_of("early").restarts, 0);
    late.handle().kill();
    pass(3s);
    EXPECT_EQ(status_of("early").restarts, 1);
  });
}

TEST_F(Supervision, ARestartedParentGetsTheNamesOfItsChildrenBack) {
  simulate(
      [&] {
        const int settle = act([](Puppet& self) {
                             self.spawn_child<BlockingPuppet>(3, "helper", no_script).wait();
                             rpc::supervise("own", {puppet("leaf")});
                           }).script;
        const rpc::Child parent = puppet("parent", settle);
        rpc::supervise("tree", {parent}, {.max_restarts = 1}).wait();
        parent.handle().kill();
        parent.handle().ask(no_op()).wait();
        pass(1s);
        EXPECT_THAT(actor_names(), ElementsAre("helper", "leaf", "own", "parent", "tree"));
      },
      30);
}

TEST_F(Supervision, AStopThatIsLostWithAWorkerIsSentAgain) {
  simulate([&] {
    const rpc::Child child = puppet<BlockingPuppet>("child").on({1});
    rpc::supervise("tree", {child}).wait();
    child.handle().send(sleep_for(1h));
    child.handle().stop();
    pass(1s);
    simulation_->kill(1);
    EXPECT_EQ(child.handle().ended().wait(), "it was stopped");
  });
}

TEST_F(Supervision, ARootThatFailsOfAStrayMessageFailsTheJob) {
  expected_failure_ = "no handler";
  simulate([&] {
    const rpc::ActorHandle tree = rpc::supervise("tree", {puppet("child")}).wait();
    tree.send(no_op());
    tree.ended().wait();
  });
}

TEST_F(Supervision, AKillSkipsTheBacklog) {
  simulate([&] {
    const rpc::ActorHandle actor = puppet_on<BlockingPuppet>(1);
    int handled = 0;
    for (int i = 0; i < 100; ++i) actor.send(act([&](Puppet&) { ++handled, pass(1s); }));
    const rpc::Future<void> last = actor.ask(no_op());
    pass(1500ms);
    actor.kill();
    EXPECT_ERROR(last.wait(), rpc::ActorError, "it was killed");
    EXPECT_EQ(handled, 2);
  });
}

TEST_F(Supervision, DescendantsEndWithTheirParentOrItsWorker) {
  simulate([&] {
    for (const bool kills_worker : {false, true}) {
      const rpc::ActorHandle parent = puppet_on(1, "parent");
      const auto child_of = [](const rpc::ActorHandle& actor, int rank) {
        return actor
            .ask<rpc::ActorHandle>(
                act([=](Puppet& self) { return self.spawn_child<Puppet>(rank, "", no_script); }))
            .wait();
      };
      const rpc::ActorHandle grandchild = child_of(child_of(child_of(parent, 2), 2), 3);
      parent.ask(act([](Puppet&) { return rpc::supervise("tree", {puppet("leaf").on({3})}); }))
          .wait();
      EXPECT_EQ(actor_names().size(), 6);
      kills_worker ? simulation_->kill(1) : parent.stop();
      EXPECT_EQ(grandchild.ended().wait(), "its parent has ended");
      pass(100ms);
      EXPECT_THAT(actor_names(), IsEmpty());
    }
  });
}

TEST_F(Supervision, AnActorFailsWhenItsOwnTreeGivesUp) {
  simulate([&] {
    const rpc::ActorHandle owner = puppet_on(1);
    owner
        .ask(act(
            [](Puppet&) { return rpc::supervise("tree", {puppet("leaf")}, {.max_restarts = 0}); }))
        .wait();
    rpc::find_actor(1, "leaf").wait().kill();
    EXPECT_THAT(owner.ended().wait(), HasSubstr("'tree' has given up"));
  });
}

TEST_F(Supervision, LinksCarryFailuresBothWaysButNoOrderlyEnd) {
  simulate([&] {
    const auto linked_pair = [](int rank) {
      const std::array pair{puppet_on(1), puppet_on(rank)};
      pair[0].ask(act([=](Puppet& self) { return self.link_with(pair[1]); })).wait();
      return pair;
    };
    for (const int rank : {1, 2}) {
      for (const int victim : {0, 1}) {
        const auto pair = linked_pair(rank);
        pair[victim].send(crash());
        EXPECT_EQ(pair[1 - victim].ended().wait(), "a linked actor has failed: it has stumbled");
      }
      const auto pair = linked_pair(rank);
      pair[1].stop();
      pass(1s);
      EXPECT_NO_THROW(pair[0].ask(no_op()).wait());
    }
    const auto pair = linked_pair(2);
    simulation_->kill(1);
    EXPECT_THAT(pair[1].ended().wait(), HasSubstr("worker1 is lost"));
  });
}

}  // namespace
}  // namespace troupe::test
