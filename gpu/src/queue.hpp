#pragma once

#include <memory>
#include <mutex>
#include <set>

#include "gpu.hpp"
#include "troupe/tensor/backend.hpp"

namespace troupe::gpu {

class Capture;

class Queue final : public DeviceQueue {
 public:
  explicit Queue(Gpu& gpu);

  /// The queue behind the calling thread's current stream.
  static Queue& current(Device device);

  std::shared_ptr<const Marker> mark() override;
  std::shared_ptr<const Timestamp> timestamp() override;
  void wait(const Marker& marker) override;
  void synchronize() override;
  void keep(const Storage& storage) override;

  Gpu& gpu() const { return gpu_; }
  const Lane& lane() const { return *lane_; }
  const BlockPtr& fault() const { return fault_; }
  /// Has the next `synchronize` look at another `Fault` too.
  void watch(const BlockPtr& fault);

  /// What becomes of launches. Only a queue that one thread has to itself may leave the default
  /// mode, in which they run.
  struct Mode {
    bool rehearsing = false;     ///< They are skipped.
    Capture* capture = nullptr;  ///< They are recorded there.
  };

  const Mode& mode() const { return mode_; }
  void run_in(Mode mode, const Backend::Work& work);
  /// Throws during a rehearsal or a capture.
  void expect_live(std::string_view operation) const;

 private:
  Gpu& gpu_;
  std::shared_ptr<const Lane> lane_;
  BlockPtr fault_;
  Mode mode_;
  std::mutex mutex_;
  std::set<BlockPtr> watched_;
};

}  // namespace troupe::gpu
