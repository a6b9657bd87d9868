#pragma once

// For tests in which a pipe's nodes die, join and leave.

#include <csignal>
#include <set>

#include "harness/harness.hpp"
#include "models.hpp"

namespace troupe::test {

using Kind = PipeEvent::Kind;

/// The process behind one stage of a local cluster.
inline pid_t process_of(const Pipe& pipe, int stage) {
  const std::string& name = pipe.workers().at(stage).name;
  return std::stoi(name.substr(name.rfind(' ')));
}

inline void kill_stage(const Pipe& pipe, int stage) { ::kill(process_of(pipe, stage), SIGKILL); }

/// Nodes that the test starts, and can start again at the same addresses. Each has its own cache.
class RunningNodes {
 public:
  explicit RunningNodes(int count) : processes_(count) {
    for (int index = 0; index < count; ++index) launch(index, {});
    for (const auto& process : processes_) addresses.push_back(process->address());
  }

  Process& operator[](int index) { return *processes_[index]; }
  void kill(int index) { processes_[index].reset(); }
  void start(int index) {
    launch(index, addresses[index]);
    processes_[index]->address();
  }

  std::filesystem::path cache_of(int index) const { return caches_ / std::to_string(index); }

  std::vector<HostPort> addresses;

 private:
  void launch(int index, const HostPort& address) {
    processes_[index].emplace("/proc/self/exe",
                              std::vector<std::string>{"node", "--listen", to_string(address),
                                                       "--cache-dir", cache_of(index)});
  }

  TempDir caches_;
  std::vector<std::optional<Process>> processes_;
};

class DeviceRecovery : public testing::Test {
 protected:
  DeviceRecovery() {
    options.on_event = log.listener();
    options.on_replay = [this](const StepResult& result) { replayed.push_back(result.step); };
  }

  void keep_checkpoints(int64_t every) { options.checkpoints = {folder.path(), every}; }
  /// So that a lost stage's state has to come from the disk or the seed.
  void make_no_backups() { options.recovery.backup_bytes = 0; }

  testing::AssertionResult is_undisturbed(Pipe& pipe, int replicas = 1) const {
    const auto train = [&](Pipe& other) { train_to(other, pipe.steps()); };
    return same_weights(pipe.weights(), undisturbed_weights(options, train, replicas));
  }

  static void train_until_on(Pipe& pipe, size_t nodes) {
    ASSERT_TRUE(eventually([&] {
      train_to(pipe, pipe.steps() + 1);
      std::set<NodeId> used;
      for (const Cluster::Worker& worker : pipe.workers()) used.insert(worker.node);
      return used.size() == nodes;
    }));
  }

  TempDir folder;
  EventLog log;
  std::vector<int64_t> replayed;
  PipeOptions options = device_options();
};

using Recovery = DeviceRecovery;

}  // namespace troupe::test
