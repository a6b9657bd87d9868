#pragma once

// Troupe's own, and not part of the compatibility promise.

#include <chrono>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "troupe/actors/links.hpp"

namespace troupe {

/// What a node is doing, and for whom. Any thread may call it.
class ActiveJobs {
 public:
  explicit ActiveJobs(const Links& links) : links_(&links) {}

  /// Fills in the owner and the time. The job lasts until `end`, or until the link to its driver
  /// ends; without such a link it does not begin. `name` is that of the actor which runs it.
  void begin(const std::string& name, ActiveJob job);
  void update(const std::string& name, JobProgress progress);
  void end(const std::string& name);
  bool contains(const std::string& name) const;
  /// Oldest first.
  std::vector<ActiveJob> list() const;

  /// Replaces the list of the state that the actor called `keeper` holds.
  void keep(const std::string& keeper, std::vector<KeptState> kept);
  std::vector<KeptState> kept() const;

  /// On an RPC worker: `describe` is called for each request for the node's status.
  void describe_worker_with(std::function<std::optional<WorkerReport>()> describe);
  std::optional<WorkerReport> worker() const;

  /// The actors that a driver still needs, for their jobs or for the state that they keep.
  std::vector<std::string> needed_actors() const;
  /// For the endpoint, once the link to `driver` has ended.
  void end_all_of(NodeId driver);

 private:
  struct Entry {
    std::string name;
    ActiveJob job;
    std::chrono::steady_clock::time_point start;
  };

  const Links* links_;
  mutable std::mutex mutex_;
  std::vector<Entry> entries_;
  std::string keeper_;
  std::vector<KeptState> kept_;
  std::function<std::optional<WorkerReport>()> describe_worker_;
};

}  // namespace troupe
