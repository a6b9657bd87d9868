#include <csignal>

#include <netinet/in.h>
#include <sys/socket.h>

#include "rpc/worker/placement.hpp"
#include "troupe/tensor/file.hpp"
#include "workers.hpp"

namespace troupe::test {
namespace {

rpc::Placement place_in(const std::map<std::string, std::string>& variables,
                        const rpc::Options& options = {}) {
  return rpc::find_placement(options, [&](const char* name) {
    return variables.contains(name) ? std::optional(variables.at(name)) : std::nullopt;
  });
}

std::string summary(const rpc::Placement& place) {
  return fmt::format("{} of {} at {}", place.rank, place.world_size, place.rendezvous.host);
}

TEST(Placement, WithoutARankAProcessStartsTheOthers) {
  EXPECT_TRUE(place_in({}).starts_others);
  EXPECT_EQ(summary(place_in({}, {.world_size = 5})), "0 of 5 at 127.0.0.1");
  EXPECT_TRUE(place_in({{"SLURM_PROCID", "0"},
                        {"SLURM_NTASKS", "8"},
                        {"SLURM_JOB_NODELIST", "a"},
                        {"ENVIRONMENT", "BATCH"}})
                  .starts_others)
      << "a batch script, without srun";
  EXPECT_TRUE(place_in({{"SLURM_PROCID", "0"},
                        {"SLURM_STEP_NUM_TASKS", "1"},
                        {"SLURM_JOB_NODELIST", "a"},
                        {"SLURM_STEP_ID", "4294967290"}})
                  .starts_others)
      << "the shell of salloc";
}

TEST(Placement, TorchrunsVariablesComeFirstAndItsOwnPortIsLeftAlone) {
  std::map<std::string, std::string> variables{{"RANK", "3"},           {"WORLD_SIZE", "4"},
                                               {"MASTER_ADDR", "head"}, {"MASTER_PORT", "29500"},
                                               {"SLURM_PROCID", "1"},   {"SLURM_NTASKS", "2"}};
  EXPECT_EQ(summary(place_in(variables)), "3 of 4 at head");
  EXPECT_EQ(place_in(variables).rendezvous.port, 29500);
  variables["TORCHELASTIC_USE_AGENT_STORE"] = "True";
  EXPECT_EQ(place_in(variables).rendezvous.port, 29501);
  EXPECT_EQ(
      summary(place_in(variables, {.rank = 1, .world_size = 2, .rendezvous = {{"other", 1}}})),
      "1 of 2 at other");
}

TEST(Placement, SlurmsTasksMeetOnTheFirstNode) {
  const auto task = [](const char* nodes, const char* job) {
    return place_in({{"SLURM_PROCID", "2"},
                     {"SLURM_NTASKS", "8"},
                     {"SLURM_STEP_NUM_TASKS", "4"},
                     {"SLURM_STEP_NODELIST", nodes},
                     {"SLURM_JOB_ID", job},
                     {"SLURM_STEP_ID", "0"},
                     {"ENVIRONMENT", "BATCH"}});
  };
  EXPECT_EQ(summary(task("gpu[03-05,09]-ib,login", "7")), "2 of 4 at gpu03-ib");
  EXPECT_EQ(summary(task("a-1,b", "7")), "2 of 4 at a-1");
  EXPECT_EQ(task("a", "7").rendezvous.port, task("a", "7").rendezvous.port);
  EXPECT_NE(task("a", "7").rendezvous.port, task("a", "8").rendezvous.port);
}

TEST(Placement, WhatIsMissingOrWrongIsNamed) {
  EXPECT_ERROR(place_in({}, {.rank = 1}), InputError, "--rank needs --world-size");
  EXPECT_ERROR(place_in({}, {.rank = 1, .world_size = 2}), InputError, "--rendezvous");
  EXPECT_ERROR(place_in({}, {.rank = 2, .world_size = 2}), InputError, "from 0 to 1");
  EXPECT_ERROR(place_in({}, {.workers = 0}), InputError, "from 1 to 1024");
  EXPECT_ERROR(place_in({{"RANK", "x"}, {"WORLD_SIZE", "2"}}), InputError, "RANK is 'x'");
  EXPECT_ERROR(place_in({{"RANK", "0"}, {"WORLD_SIZE", "2"}}, {.world_size = 3}), InputError,
               "WORLD_SIZE is 2");
  EXPECT_ERROR(place_in({{"OMPI_COMM_WORLD_RANK", "0"},
                         {"OMPI_COMM_WORLD_SIZE", "4"},
                         {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}}),
               InputError, "--rendezvous");
}

/// Workers that are started by hand.
class ByHand : public testing::Test {
 protected:
  // The socket keeps the port from other tests, and lets rank 0 have it since it never listens.
  ByHand() {
    const int on = 1;
    ::setsockopt(socket_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    EXPECT_EQ(::bind(socket_.get(), reinterpret_cast<sockaddr*>(&address), size), 0);
    ::getsockname(socket_.get(), reinterpret_cast<sockaddr*>(&address), &size);
    rendezvous_.port = ntohs(address.sin_port);
  }

  Process& start(int rank, int world_size, std::vector<std::string> flags = {},
                 const std::string& mode = "plain") {
    flags.insert(flags.begin(), {"worker", mode, fmt::format("--rank={}", rank),
                                 fmt::format("--world-size={}", world_size),
                                 fmt::format("--rendezvous={}", rendezvous_)});
    return processes_.emplace_back("/proc/self/exe", flags);
  }

  static void expect_end(Process& process, int status, const std::string& message) {
    EXPECT_EQ(process.wait(), status);
    EXPECT_THAT(process.err(), HasSubstr(message));
  }

  Descriptor socket_{::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  HostPort rendezvous_;
  std::deque<Process> processes_;
};

TEST_F(ByHand, WorkersMeetInAnyOrderAndAreKnownByName) {
  start(2, 3, {"--name=last"});
  start(0, 3);
  rpc::init({.rank = 1, .world_size = 3, .rendezvous = rendezvous_, .name = "middle"});
  EXPECT_ERROR(rpc::init(), Error, "initialized already");
  EXPECT_EQ(rpc::self().name, "middle");
  EXPECT_EQ(rpc::call<neg>("last", ones({})).item(), -1);
  EXPECT_EQ(rpc::call<neg>("worker0", ones({})).item(), -1);
  expect_end(start(2, 3, {"--startup=0.5"}), 1, "a live worker has that rank");
  EXPECT_THAT(rpc::join(), testing::IsEmpty());
  EXPECT_EQ(processes_[0].wait(), 0);
  EXPECT_EQ(processes_[1].wait(), 0);
}

TEST_F(ByHand, DuplicateNamesStopEveryone) {
  start(0, 2, {"--name=twin"});
  start(1, 2, {"--name=twin"});
  for (Process& process : processes_)
    expect_end(process, 2, "two workers are called 'twin': ranks 0 and 1");
}

TEST_F(ByHand, DuplicateRanksStopEveryone) {
  for (const int rank : {0, 1, 1}) start(rank, 3);
  for (Process& process : processes_) expect_end(process, 2, "two workers have rank 1");
}

TEST_F(ByHand, DifferentWorldSizesStopEveryone) {
  start(0, 2);
  start(1, 3);
  for (Process& process : processes_) expect_end(process, 2, "2 for rank 0, but 3 for rank 1");
}

TEST_F(ByHand, MissingWorkersAreNamedAtTheDeadline) {
  expect_end(start(1, 2, {"--startup=0.2"}), 1, "rank 0 did not come to 127.0.0.1");
  expect_end(start(0, 3, {"--startup=0.2"}), 1, "rank 1, 2 did not come");
}

TEST_F(ByHand, ADifferentProgramIsTurnedAwayAtOnce) {
  start(0, 2, {"--startup=3600"});
  expect_end(start(1, 2, {"--startup=3600"}, "different"), 1,
             "a different program, which lacks the function 'extra'");
}

TEST_F(ByHand, AFrozenWorkerIsLostToCallsAndToJoin) {
  const Process& frozen = start(1, 2);
  rpc::init({.rank = 0, .world_size = 2, .rendezvous = rendezvous_, .node = {.patience = 3s}});
  frozen.signal(SIGSTOP);
  EXPECT_ERROR(rpc::call<gate_is_open>(1), NodeError, "worker1 is lost: it did not answer for 3 s");
  EXPECT_THAT(rpc::join(), testing::ElementsAre(HasSubstr("worker1 is lost")));
}

TEST_F(ByHand, WorkersEndWhenRankZeroLeaves) {
  Process& other = start(1, 2);
  rpc::init({.rank = 0, .world_size = 2, .rendezvous = rendezvous_});
  rpc::call<gate_is_open>(1);
  rpc::leave();
  expect_end(other, 1, "worker0 is lost");
}

TEST_F(ByHand, AKilledWorkerIsStartedAgainAnotherJoinsAndAllExitWithZero) {
  Process& first = start(1, 3);
  start(2, 3);
  rpc::init({.rank = 0, .world_size = 3, .rendezvous = rendezvous_});
  const rpc::WorkerEvents events;
  first.signal(SIGKILL);
  EXPECT_EQ(events.next().wait().state, rpc::Worker::State::lost);
  expect_end(start(1, 3, {"--name=worker2"}), 2, "two workers are called 'worker2'");
  expect_end(start(1, 4), 2, "3 for rank 0, but 4 for rank 1");
  Process& second = start(1, 3);
  EXPECT_EQ(events.next().wait().restarts, 1);

  Process extra("/proc/self/exe", {"worker", "plain", fmt::format("--join={}", rendezvous_)});
  EXPECT_EQ(events.next().wait().name, "worker3");
  EXPECT_EQ(rpc::remote<neg>(1, rpc::remote<neg>(1, ones({}))).fetch().item(), 1);
  EXPECT_EQ(rpc::call<neg>(3, ones({})).item(), -1);
  rpc::remove_worker(2).wait();
  EXPECT_EQ(processes_[1].wait(), 0) << processes_[1].err();

  EXPECT_THAT(rpc::join(), testing::IsEmpty());
  EXPECT_EQ(second.wait(), 0);
  EXPECT_EQ(extra.wait(), 0);
}

TEST(Launch, ALocalWorkerThatFailsToStartIsReportedAtOnce) {
  EXPECT_ERROR(rpc::init({.arguments = {{"worker", "stillborn"}}, .startup = 1h}), NodeError,
               "did not start: it exited with status 3");
  EXPECT_ERROR(rpc::self(), Error, "RPC has not been initialized");
}

TEST(Launch, ARemovedWorkerFinishesItsOwnWork) {
  Process run("/proc/self/exe", {"worker", "removed", "--world-size=2"});
  EXPECT_EQ(run.wait(), 0) << run.err();
  EXPECT_EQ(run.out(), "it has finished\n");
}

TEST(Launch, AWorkerEndsCleanlyWithoutJoiningAndDespiteAStuckCall) {
  Process forgetful("/proc/self/exe", {"worker", "forgetful"});
  EXPECT_EQ(forgetful.wait(), 0) << forgetful.err();
  Process stuck("/proc/self/exe", {"worker", "stuck", "--world-size=1"});
  EXPECT_EQ(stuck.wait(), 1);
  EXPECT_THAT(stuck.err(), testing::EndsWith("it gives up\n"));
}

TEST(Launch, TheParameterServerLearnsUnderMpirun) {
  Process run("/usr/bin/env", {"mpirun", "--allow-run-as-root", "--oversubscribe", "-H",
                               "127.0.0.1:4", "-n", "4", example("parameter_server")});
  EXPECT_EQ(run.wait(), 0) << run.err();
  EXPECT_EQ(run.out(),
            "trainer 1: loss 0.000000\ntrainer 2: loss 0.000000\ntrainer 3: loss 0.000000\n");
}

TEST(Launch, TheActorAppLearnsOnItsOwnWorkers) {
  Process run(example("actor_app"), {"--world-size", "3"});
  EXPECT_EQ(run.wait(), 0) << run.err();
  EXPECT_THAT(run.out(), testing::AllOf(testing::ContainsRegex("step 0: loss 0.0[4-9]"),
                                        HasSubstr("step 100: loss 0.000"),
                                        testing::EndsWith("it was stopped\n")));
}

}  // namespace
}  // namespace troupe::test
