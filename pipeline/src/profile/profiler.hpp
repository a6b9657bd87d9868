#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "troupe/pipeline/profile.hpp"
#include "troupe/tensor/device_queue.hpp"

namespace troupe::pipeline {

/// Seconds on this machine's steady clock.
double clock_time();

/// What a stage has done since it last reported. Any thread may call it.
class Profiler : public std::enable_shared_from_this<Profiler> {
 public:
  Profiler(std::vector<LinkTraffic> links, Device device)
      : device_(device), links_(std::move(links)) {}

  /// It ends now.
  void add(Activity activity);
  /// It ends when `end` completes.
  void add_when(const Event& end, const Activity& activity);

  /// Calls `work`, and adds it as `activity`. On a GPU that lasts for as long as the current stream
  /// takes over the kernels that `work` launches.
  void time(Activity activity, const auto& work) {
    const std::shared_ptr<const Timestamp> begin = timestamp();
    activity.begin = clock_time();
    work();
    begin ? add_timed({activity, begin, timestamp()}) : add(activity);
  }

  /// Ends the page, and begins the next. `links` is the node's traffic so far. It waits for the
  /// current stream of a GPU.
  StageProfile take_profile(const std::vector<LinkTraffic>& links);

 private:
  struct Timed {
    Activity activity;
    std::shared_ptr<const Timestamp> begin, end;
  };

  /// Null on the CPU.
  std::shared_ptr<const Timestamp> timestamp() const;
  void add_timed(Timed timed);
  /// Takes the timed activities, with their times on the host's clock.
  std::vector<Activity> read_timestamps();
  void note(Activity activity);

  Device device_;
  std::mutex mutex_;
  StageProfile profile_;
  std::vector<Timed> timed_;
  std::vector<LinkTraffic> links_;  // When the page began.
};

/// A stage on a GPU sends a message while the device is still computing its tensors. This has each
/// transfer begin no sooner than the work that it comes from has ended. Between stages that
/// `are_linked` by a communicator, it also waits its turn after the earlier transfers of both.
void remove_waits_from_transfers(std::vector<StageProfile>& stages,
                                 const std::function<bool(int, int)>& are_linked);

}  // namespace troupe::pipeline
