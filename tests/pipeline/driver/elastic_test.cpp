// State that stays in memory while nodes die, join and leave.

#include <gmock/gmock.h>

#include "driver/recovery_fixture.hpp"
#include "support/expect.hpp"

namespace troupe::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

class DeviceElastic : public DeviceRecovery {
 protected:
  static std::vector<HostPort> addresses_of(const Pipe& pipe) {
    std::vector<HostPort> addresses;
    for (const Cluster::Worker& worker : pipe.workers()) addresses.push_back(worker.address);
    return addresses;
  }

  static void train_until(Pipe& pipe, const std::function<bool()>& condition) {
    ASSERT_TRUE(eventually([&] {
      train_to(pipe, pipe.steps() + 1);
      return condition();
    }));
  }

  /// Of `eventful_net`'s frozen layer.
  void give_frozen_weight() {
    options.weights = {{"l2.linear.weight", LazyTensor::of(randn({4, 5}))}};
  }

  /// Trains a new pipe for two steps, and returns what it has said.
  std::string events_of_a_job(const ClusterOptions& nodes) {
    log.events.clear();
    Cluster cluster(nodes);
    Pipe pipe(cluster, eventful_net(), options);
    train_to(pipe, 2);
    EXPECT_TRUE(is_undisturbed(pipe, nodes.replicas));
    return log.text();
  }

  static std::vector<std::filesystem::path> files_in(const std::filesystem::path& folder,
                                                     std::string_view extension) {
    std::vector<std::filesystem::path> files;
    std::error_code missing;
    for (const auto& entry : std::filesystem::directory_iterator(folder, missing)) {
      if (entry.path().extension() == extension) files.push_back(entry);
    }
    return files;
  }
};

using Elastic = DeviceElastic;

TEST_F(DeviceElastic, ALocalStageComesBackFromTheDriversBackup) {
  Cluster cluster({.stages = 3});
  Pipe pipe(cluster, eventful_net(), options);
  for (const int victim : {0, 2, 1}) {
    train_to(pipe, pipe.steps() + 4);
    replayed.clear();
    kill_stage(pipe, victim);
    train_to(pipe, pipe.steps() + 1);
    EXPECT_LE(replayed.size(), 1);
  }
  EXPECT_EQ(log.steps(Kind::rollback).size(), 3);
  EXPECT_TRUE(is_undisturbed(pipe));
}

TEST_F(DeviceElastic, AReplicaGivesItsStateAndNoStepIsReplayed) {
  make_no_backups();
  RunningNodes nodes(4);
  Cluster cluster({.nodes = nodes.addresses, .replicas = 2});
  Pipe pipe(cluster, eventful_net(), options);
  train_to(pipe, 6);
  nodes.kill(1);
  train_to(pipe, 8);
  EXPECT_THAT(log.steps(Kind::rollback), ElementsAre(6));
  EXPECT_THAT(replayed, IsEmpty());
  EXPECT_TRUE(is_undisturbed(pipe, 2));
}

TEST_F(Elastic, ARunningNodesStateComesFromItsNeighbour) {
  RunningNodes nodes(3);
  Cluster cluster({.nodes = nodes.addresses});
  Pipe pipe(cluster, eventful_net(), options);
  train_to(pipe, 20);
  nodes.kill(1);
  train_to(pipe, 22);
  EXPECT_THAT(log.steps(Kind::rollback), ElementsAre(testing::Gt(0)));
  EXPECT_THAT(log.text(), HasSubstr("stayed in place"));
  EXPECT_TRUE(is_undisturbed(pipe));
}

TEST_F(DeviceElastic, AJobMovesToWhollyNewNodesAndRepeatsNoStep) {
  give_frozen_weight();
  RunningNodes nodes(5);
  const std::vector<HostPort>& all = nodes.addresses;
  Cluster cluster({.nodes = {all[0], all[1]}});
  Pipe pipe(cluster, eventful_net(), options);
  train_to(pipe, 3);
  for (const int node : {2, 3, 4}) cluster.add_node(all[node]);
  for (const int node : {0, 1}) cluster.remove_node(all[node]);
  train_until(pipe, [&] { return addresses_of(pipe) == std::vector{all[2], all[3], all[4]}; });
  nodes.kill(0);
  nodes.kill(1);
  train_to(pipe, pipe.steps() + 2);
  EXPECT_THAT(replayed, IsEmpty());
  EXPECT_THAT(log.steps(Kind::loss), IsEmpty());
  EXPECT_EQ(log.steps(Kind::join).size(), 3);
  EXPECT_TRUE(is_undisturbed(pipe));
}

TEST_F(Elastic, ARemovedNodeIsFreeForAnotherJob) {
  RunningNodes nodes(2);
  Cluster cluster({.nodes = nodes.addresses});
  Pipe pipe(cluster, eventful_net(), options);
  cluster.remove_node(nodes.addresses[0]);
  train_until_on(pipe, 1);
  Cluster other({.nodes = {nodes.addresses[0]}});
  Pipe theirs(other, eventful_net(), options);
  train_to(theirs, 1);
  train_to(pipe, pipe.steps() + 1);
  EXPECT_TRUE(is_undisturbed(pipe));

  Cluster local = threads_for(1);
  EXPECT_THROW(local.add_node(nodes.addresses[0]), InputError);
}

TEST_F(Elastic, ThePipeFollowsItsNodesFileAndOutlastsAMistakeInIt) {
  RunningNodes nodes(2);
  const std::vector<HostPort>& all = nodes.addresses;
  nodes.kill(1);
  const std::filesystem::path file = folder / "nodes";
  write_file(file, fmt::format("{}\n{}\n", all[0], all[1]));
  Cluster cluster({.nodes_file = file});
  Pipe pipe(cluster, eventful_net(), options);
  EXPECT_THAT(addresses_of(pipe), ElementsAre(all[0]));
  nodes.start(1);
  train_until_on(pipe, 2);

  write_file(file, "# all\nthe-second-one\n");
  train_until(pipe, [&] { return log.text().find("nodes:2: ") != std::string::npos; });
  EXPECT_EQ(pipe.workers().size(), 2);
  write_file(file, to_string(all[1]));
  train_until(pipe, [&] { return addresses_of(pipe) == std::vector{all[1]}; });
  EXPECT_THAT(replayed, IsEmpty());
  EXPECT_TRUE(is_undisturbed(pipe));
}

TEST_F(DeviceElastic, ASecondJobIsSentNoFrozenWeightUnlessTheCacheIsDamagedOrStale) {
  give_frozen_weight();
  RunningNodes nodes(1);
  const auto job = [&] { return events_of_a_job({.nodes = nodes.addresses}); };
  const auto cached = [&] { return files_in(nodes.cache_of(0), ".weight"); };
  EXPECT_THAT(job(), HasSubstr("came from the driver"));
  ASSERT_TRUE(eventually([&] { return cached().size() == 1; }));
  nodes.kill(0);
  nodes.start(0);
  EXPECT_THAT(job(), testing::AllOf(HasSubstr("caches"), Not(HasSubstr("from the driver"))));

  std::string bytes = read_file(cached()[0]);
  bytes[bytes.size() - 20] ^= 1;
  write_file(cached()[0], bytes);
  EXPECT_THAT(job(), HasSubstr("came from the driver"));
  give_frozen_weight();
  EXPECT_THAT(job(), HasSubstr("came from the driver"));
}

TEST_F(Elastic, ANodeGetsAFrozenWeightFromAnothersCache) {
  give_frozen_weight();
  RunningNodes nodes(2);
  events_of_a_job({.nodes = {nodes.addresses[1]}});
  EXPECT_THAT(events_of_a_job({.nodes = nodes.addresses, .replicas = 2}),
              testing::AllOf(HasSubstr("from other nodes"), Not(HasSubstr("from the driver"))));
}

TEST_F(DeviceElastic, NodesWriteAndReadTheirOwnShardsWhichAnyOtherLayoutOpens) {
  make_no_backups();
  options.checkpoints = {".", 100, CheckpointOptions::Earlier::resume};
  RunningNodes nodes(2);
  const std::filesystem::path nodes_folder = std::filesystem::current_path();
  const std::shared_ptr<void> go_back(nullptr, [&](void*) { current_path(nodes_folder); });
  current_path(folder.path());
  const auto resume_to = [&](const ClusterOptions& layout, int64_t steps) {
    Cluster cluster(layout);
    Pipe pipe(cluster, eventful_net(), options);
    EXPECT_EQ(pipe.steps(), steps - 2);
    train_to(pipe, steps);
    pipe.checkpoint();
    EXPECT_TRUE(is_undisturbed(pipe));
  };
  resume_to({.nodes = nodes.addresses}, 2);
  int64_t shards = 0;
  for (const auto& file : files_in(folder / "step-00000002", ".bin")) {
    const bool is_shard = file.filename() != "tensors.bin";
    EXPECT_EQ(std::filesystem::file_size(file) > 0, is_shard) << file;
    shards += is_shard ? 1 : 0;
  }
  EXPECT_EQ(shards, 2);
  resume_to({.nodes = {nodes.addresses[1]}}, 4);
  EXPECT_THAT(log.text(), testing::AllOf(HasSubstr("came from the checkpoint's files"),
                                         Not(HasSubstr("from the driver"))));
  resume_to({.stages = 3}, 6);
}

}  // namespace
}  // namespace troupe::test
