#pragma once

// Troupe's own, and not part of the compatibility promise.

#include <chrono>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "troupe/actors/status.hpp"

namespace troupe {

/// What a node is doing, and for whom. Any thread may call it.
class ActiveJobs {
 public:
  /// Fills in the owner and the time. The job lasts until `end`, or until the link to its driver
  /// ends; without such a link it does not begin.
  void begin(const std::string& name, ActiveJob job);
  void end(const std::string& name);
  /// Oldest first.
  std::vector<ActiveJob> list() const;
  /// Each is that of the actor which runs the job.
  std::vector<std::string> names() const;

  /// For the endpoint, as links begin and end.
  void meet(NodeId node, const std::string& owner);
  void part(NodeId node);

 private:
  struct Entry {
    std::string name;
    ActiveJob job;
    std::chrono::steady_clock::time_point start;
  };

  mutable std::mutex mutex_;
  std::map<NodeId, std::string> owners_;
  std::vector<Entry> entries_;
};

}  // namespace troupe
