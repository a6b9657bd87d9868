// Supervision, groups and their tools, between real processes.

#include <csignal>
#include <set>
#include <sstream>
#include <thread>

#include <nlohmann/json.hpp>

#include "rpc/worker/process.hpp"
#include "troupe/actors/caf.hpp"
#include "troupe/actors/links.hpp"
#include "workers.hpp"

namespace troupe::test {
namespace {

struct Load {
  Weights weights;
  bool stalls = false;
  TROUPE_MESSAGE("test.load", weights, stalls)
};

struct Pour {
  rpc::ActorHandle into;
  int mebibytes = 0;
  TROUPE_MESSAGE("test.pour", into, mebibytes)
};

class Tank : public rpc::Actor {
 public:
  using Actor::Actor;

  caf::behavior make_behavior() override {
    return handlers(
        [this](const Load& load) {
          if (load.stalls) await_gate();
          for (const auto& [name, weight] : load.weights) total_ += sum(weight.read()).item();
          return total_;
        },
        [](const Pour& order) {
          for (int i = 0; i < order.mebibytes; ++i)
            order.into.send(Load{{{"w", LazyTensor::of(ones({1 << 18}))}}, true});
        });
  }

 private:
  double total_ = 0;
};

struct StallingTank : Tank {
  using Tank::Tank;
};

const AtStart register_tanks([] {
  register_messages<Load, Pour>();
  rpc::register_actor<Tank>("Tank");
  rpc::register_actor<StallingTank>("StallingTank", caf::detached);
});

using ActorApps = Workers;

TEST_F(ActorApps, LargeWeightsLeaveTheSenderOnceForAnyNumberOfActors) {
  rpc::ActorGroup group;
  for (int i = 0; i < 9; ++i) group.members.push_back(rpc::spawn<Tank>(1 + i % 3, "").wait());
  const Tensor weight = ones({1 << 20});
  EXPECT_THAT(group.gather<double>(Load{{{"w", LazyTensor::of(weight)}}}).wait(),
              testing::Each(1 << 20));
  int64_t sent = 0;
  for (const LinkTraffic& link : rpc::WorkerProcess::current()->node().links().traffic())
    sent += link.sent;
  EXPECT_GT(sent, weight.bytes());
  EXPECT_LT(sent, weight.bytes() + (100 << 10));
  EXPECT_TRUE(eventually([] { return memory_stats().in_use == 4 << 20; }))
      << "the broadcast has ended";
}

TEST_F(ActorApps, AFloodFromOneHandlerOrManyStaysSmallAndArrivesWhole) {
  const rpc::ActorHandle sink = rpc::spawn<StallingTank>(1, "").wait();
  const rpc::ActorHandle source = rpc::spawn<Tank>(2, "").wait();
  source.ask(Pour{sink, 150}).wait();
  std::vector<rpc::Future<void>> pours(150);
  for (auto& pour : pours) pour = source.ask(Pour{sink, 1});
  EXPECT_FALSE(pours[0].wait_for(200ms)) << "the source is paused";
  rpc::call<open_gate>(1);
  rpc::wait_all(pours);
  EXPECT_TRUE(eventually([&] { return sink.ask<double>(Load{}).wait() == 300 << 18; }));
  EXPECT_LT(rpc::call<peak_tensor_memory>(1), 36 << 20);
  EXPECT_LT(rpc::call<peak_tensor_memory>(2), 48 << 20);
}

TEST_F(ActorApps, ManyThreadsKeepAskingWhileActorsAreKilled) {
  const rpc::Child tanks = rpc::child<Tank>("tank").copies(4);
  const rpc::ActorHandle tree =
      rpc::supervise("tree", {tanks}, {.max_restarts = 1000, .backoff = 0ms}).wait();
  const rpc::ActorPool pool(tanks.group(), {.in_flight = 2, .retries = 1000});
  std::atomic<int> answers = 0;
  {
    std::vector<std::jthread> askers;
    askers.reserve(4);
    for (int i = 0; i < 4; ++i) {
      askers.emplace_back([&, i] {
        for (int round = 0; round < 100; ++round, ++answers) {
          if (round % 10 == 0) tanks.group()[i].kill();
          rpc::wait_all(
              std::vector{pool.ask(Load{}), tanks.group().gather(Load{}, {.retries = 1000})});
        }
      });
    }
  }
  EXPECT_EQ(answers, 400);
  tree.stop();
  EXPECT_EQ(tree.ended().wait(), "it was stopped");
  EXPECT_TRUE(all_is_released());
}

TEST_F(ActorApps, CancellingABacklogWhileItDrainsLeavesNothingBehind) {
  const rpc::ActorHandle tank = rpc::spawn<Tank>(1, "").wait();
  const Load load{{{"w", LazyTensor::of(ones({1 << 10}))}}};
  for (int round = 0; round < 5; ++round) {
    std::vector<rpc::Future<void>> answers(200);
    for (auto& answer : answers) answer = tank.ask(load);
    for (const auto& answer : answers) answer.cancel();
  }
  EXPECT_TRUE(all_is_released());
}

TEST(Futures, OneThatLosesManyRacesDoesNotGrow) {
  const rpc::Promise<void> never;
  const int64_t before = heap_memory();
  for (int i = 0; i < 10'000; ++i) {
    const rpc::Promise<void> soon;
    const auto first = rpc::when_any(never.future(), soon.future());
    soon.set();
    ASSERT_EQ(first.wait(), 1);
  }
  EXPECT_LT(heap_memory() - before, 100'000);
}

TEST_F(ActorApps, StatusShowsTheTreeOfAllWorkersWithMailboxesAndRestarts) {
  const rpc::Child tank = rpc::child<StallingTank>("tank").on({2});
  rpc::supervise("root", {rpc::supervisor("inner", {tank})}).wait();
  tank.handle().kill();
  tank.handle().ask(Load{}).wait();
  for (int i = 0; i < 4; ++i) tank.handle().send(Load{{}, true});
  const auto status = [](std::vector<std::string> flags) {
    flags.insert(flags.begin(), {"status", fmt::format("--nodes={}", rpc::self().address)});
    Process command(example("troupe"), flags);
    EXPECT_EQ(command.wait(), 0) << command.err();
    return command.out();
  };
  EXPECT_TRUE(eventually([&] { return status({}).find("busy   3 (") != std::string::npos; }));
  EXPECT_THAT(status({}),
              testing::ContainsRegex("RESTARTS\n"
                                     "root +supervisor +worker0 +idle +0 +0\n"
                                     "  inner +supervisor +worker0 +idle +0 +0\n"
                                     "    tank +StallingTank +worker2 +busy +3 \\(0 KiB\\) +1\n"));
  const auto nodes = nlohmann::json::parse(status({"--json"}))["nodes"];
  EXPECT_EQ(nodes.size(), 4);
  EXPECT_EQ(nodes[2]["worker"]["actors"][0]["messages"], 3);
  rpc::call<open_gate>(2);
}

TEST(ActorThreads, OneThatHasStartedATreeNeedNotEndBeforeJoin) {
  rpc::init({.world_size = 1});
  const Event started;
  const Event joined;
  const std::jthread starter([&] {
    rpc::supervise("tree", {rpc::child<Tank>("tank")}).then([](const rpc::ActorHandle&) {}).wait();
    started.complete();
    joined.wait();
  });
  started.wait();
  std::jthread([] { EXPECT_THAT(rpc::join(), testing::IsEmpty()); }).join();
  joined.complete();
}

TEST(ActorTrace, HasEachHandlerAndCallWithAnArrowFromItsSender) {
  const TempDir folder;
  rpc::init({.workers = 2, .arguments = {{"worker", "plain"}}, .trace = folder / "trace.json"});
  rpc::spawn<Tank>(1, "a \"tank\"").wait().ask(Load{}).wait();
  rpc::call<gate_is_open>(1);
  EXPECT_THAT(rpc::join(), testing::IsEmpty());

  std::map<std::string, std::multiset<std::string>> names;  // By the kind of event.
  std::map<std::string, std::multiset<std::string>> arrows;
  const auto trace = nlohmann::json::parse(read_file(folder / "trace.json"));
  for (const auto& event : trace["traceEvents"]) {
    const std::string kind = event["ph"];
    names[event.value("cat", kind)].insert(
        std::string(kind == "M" ? event["args"]["name"] : event["name"]));
    if (event.contains("id")) arrows[kind].insert(std::string(event["id"]));
  }
  EXPECT_THAT(names["work"], testing::ElementsAre("Tank", "gate_is_open", "test.load"));
  EXPECT_THAT(names["M"], testing::IsSupersetOf({"worker0", "worker1", "a \"tank\""}));
  EXPECT_EQ(arrows["s"].size(), 3);
  EXPECT_EQ(arrows["s"], arrows["f"]);
}

TEST(CartPole, IsSolvedWhileEveryWorkerIsKilledAndComesBack) {
  Process run(example("cartpole"), {});
  const auto processes_of = [&](int rank) {
    std::vector<pid_t> processes;
    std::istringstream lines(run.out());
    const std::string start = fmt::format("worker{} is up, as process ", rank);
    for (std::string line; std::getline(lines, line);) {
      if (line.starts_with(start)) processes.push_back(std::stoi(line.substr(start.size())));
    }
    return processes;
  };
  ASSERT_TRUE(eventually([&] { return run.out().find("round 1:") != std::string::npos; }));
  for (const int rank : {1, 2, 3, 1}) {
    const std::vector<pid_t> before = processes_of(rank);
    ::kill(before.back(), SIGKILL);
    ASSERT_TRUE(eventually([&] { return processes_of(rank).size() > before.size(); })) << run.err();
  }
  EXPECT_THAT(run.out(), testing::Not(HasSubstr("solved")));
  EXPECT_EQ(run.wait(), 0) << run.err();
  EXPECT_THAT(run.out(), testing::EndsWith("solved\n"));
  EXPECT_THAT(run.err(), HasSubstr("restarting the actor 'rollout-"));
}

}  // namespace
}  // namespace troupe::test
