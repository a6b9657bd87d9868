#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "troupe/actors/node.hpp"

namespace troupe {

/// A stage that a node runs.
struct Duty {
  std::string model;
  int stage = 0;
  int stages = 0;  ///< Of the whole job.
  NodeId driver = 0;
  std::string owner;   ///< Who runs the driver: "ada@lab3 (process 4242)".
  double seconds = 0;  ///< Since it began.

  TROUPE_FIELDS(model, stage, stages, driver, owner, seconds)
};

/// "stage 0 of 2 of the model 'gpt2', for ada@lab3 (process 4242), since 3 min ago"
std::string to_string(const Duty& duty);

/// What a node is doing, and for whom. Any thread may call it.
class Duties {
 public:
  /// Fills in the owner and the time. The duty lasts until `end`, or until the link to its driver
  /// ends; without such a link it does not begin.
  void begin(const std::string& name, Duty duty);
  void end(const std::string& name);
  /// Oldest first.
  std::vector<Duty> list() const;

  /// For the endpoint, as links begin and end.
  void meet(NodeId node, const std::string& owner);
  void part(NodeId node);

 private:
  struct Entry {
    std::string name;
    Duty duty;
    std::chrono::steady_clock::time_point start;
  };

  mutable std::mutex mutex_;
  std::map<NodeId, std::string> owners_;
  std::vector<Entry> entries_;
};

/// What a node says of itself. Memory is the host's.
struct NodeReport {
  double uptime_seconds = 0;
  int threads = 0;
  int64_t resident_bytes = 0;
  int64_t available_bytes = 0;  ///< What the machine could give it besides.
  std::vector<Duty> duties;

  TROUPE_FIELDS(uptime_seconds, threads, resident_bytes, available_bytes, duties)
};

struct NodeStatus {
  enum class Health : uint8_t { up, other_program, unreachable };

  HostPort address;
  Health health = Health::unreachable;
  std::string problem;  ///< Why it is not up.
  std::string version;  ///< Empty if it is unreachable.
  /// Missing if it is unreachable, or speaks another protocol.
  std::optional<NodeReport> report;
};

/// Asks all the nodes at once, within the patience. It makes no link, and disturbs no job.
std::vector<NodeStatus> ask_nodes(const std::vector<HostPort>& nodes,
                                  const NodeOptions& options = {});

}  // namespace troupe
