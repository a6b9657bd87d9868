#pragma once

// Where a step's time went. Times are seconds on the driver's steady clock, also for other
// machines. On a GPU they come from the device's events, and tell when the device did the work.

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "troupe/actors/status.hpp"

namespace troupe {

/// Something that a stage has done, or a message that it has received.
struct Activity {
  enum class Kind : uint8_t {
    forward,
    backward,
    input_gradient,
    weight_gradient,
    optimizer,  ///< The gradients' norm, or the update.
    // Transfers. The first two last from when another stage had them ready until they arrived.
    activations,
    gradients,
    replica_sum,  ///< Of one layer's gradients.
  };

  Kind kind = Kind::forward;
  double begin = 0, end = 0;
  uint64_t pass = 0;  ///< Tells the batches of one step apart.
  int partition = 0;
  int microbatch = 0;
  int from_stage = 0, from_partition = 0;  ///< For a transfer.

  bool is_transfer() const { return kind >= Kind::activations; }
  TROUPE_FIELDS(kind, begin, end, pass, partition, microbatch, from_stage, from_partition)
};

std::string_view to_string(Activity::Kind kind);

/// One stage, from when it reported the gradients of the step before until it reported this step's.
/// So it begins with that earlier step's update, and has every wait for the other stages.
struct StageProfile {
  static constexpr auto driver = "the driver";

  std::string node;  ///< As `Cluster::Worker::name`.
  double begin = 0, end = 0;
  double busy = 0;
  int64_t bytes = 0;  ///< What its device's allocator holds, in use or kept for reuse.
  /// In the order of their ends, and at most 65,536.
  std::vector<Activity> activities;
  /// What the stage's node has sent and received meanwhile. A peer is named as `node` is, or is
  /// `driver`.
  std::vector<LinkTraffic> links;

  double idle_share() const { return end > begin ? 1 - busy / (end - begin) : 0; }
  TROUPE_FIELDS(begin, end, busy, bytes, activities, links)
};

/// Tells what has limited the speed of some steps, all on the same nodes.
class Bottleneck {
 public:
  void add(const std::vector<StageProfile>& step);
  /// As "computing: the stages are 91 to 97% busy". Empty before the first step.
  std::string describe() const;

 private:
  struct Stage {
    std::string node;
    double busy = 0, time = 0;
    /// By sender: for how long anything was on its way here. The stage itself stands for replicas.
    std::map<int, double> transfers;
  };

  std::vector<Stage> stages_;
};

}  // namespace troupe
