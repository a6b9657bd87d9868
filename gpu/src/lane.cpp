#include "lane.hpp"

#include <algorithm>
#include <list>
#include <mutex>

#include "check.hpp"
#include "scopes.hpp"

namespace troupe::gpu {
namespace {

/// Whether a stream or an event has no more to wait for.
bool is_done(cudaError_t status) {
  if (status == cudaErrorNotReady) return false;
  check(status, "asking about a stream");
  return true;
}

class EventMarker final : public Marker, public Timestamp {
 public:
  EventMarker(int device, unsigned flags) : device_(device) {
    check(cudaEventCreateWithFlags(&event_, flags), "making an event");
  }

  static std::shared_ptr<const EventMarker> record(const Lane& lane, unsigned flags) {
    const UseDevice use(lane.device());
    auto marker = std::make_shared<const EventMarker>(lane.device(), flags);
    check(cudaEventRecord(marker->event_, lane.stream()), "recording an event");
    return marker;
  }

  ~EventMarker() override {
    release_on(device_, [this] { cudaEventDestroy(event_); });
  }

  cudaEvent_t event() const { return event_; }

  bool is_reached() const override {
    const UseDevice use(device_);
    const OutsideCapture outside;
    return is_done(cudaEventQuery(event_));
  }

  void synchronize() const override {
    const UseDevice use(device_);
    const OutsideCapture outside;
    check(cudaEventSynchronize(event_), "waiting for an event");
  }

  double seconds_since(const Timestamp& other) const override {
    const auto& start = static_cast<const EventMarker&>(other);
    const UseDevice use(device_);
    start.synchronize();
    synchronize();
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start.event_, event_), "timing two events");
    return milliseconds / 1e3;
  }

 private:
  int device_;
  cudaEvent_t event_ = nullptr;
};

struct SpareLanes {
  std::mutex mutex;
  std::list<const Lane*> lanes;
};

}  // namespace

Lane::Lane(int device, Use use) : device_(device), use_(use) {
  check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "making a stream");
}

std::shared_ptr<const Lane> Lane::take(int device, Use use) {
  static auto* const spare = new SpareLanes;
  const UseDevice current(device);
  const OutsideCapture outside;
  const Lane* lane = nullptr;
  {
    const std::scoped_lock lock(spare->mutex);
    const auto idle = std::ranges::find_if(spare->lanes, [&](const Lane* candidate) {
      return candidate->device_ == device && candidate->use_ == use &&
             is_done(cudaStreamQuery(candidate->stream_));
    });
    if (idle != spare->lanes.end()) {
      lane = *idle;
      spare->lanes.erase(idle);
    }
  }
  return {lane != nullptr ? lane : new Lane(device, use), [](const Lane* returned) {
            const std::scoped_lock lock(spare->mutex);
            spare->lanes.push_back(returned);
          }};
}

std::shared_ptr<const Marker> Lane::mark() const {
  return EventMarker::record(*this, cudaEventDisableTiming);
}

std::shared_ptr<const Timestamp> Lane::timestamp() const {
  return EventMarker::record(*this, cudaEventDefault);
}

void Lane::wait(const Marker& marker) const {
  const UseDevice use(device_);
  check(cudaStreamWaitEvent(stream_, static_cast<const EventMarker&>(marker).event(), 0),
        "waiting for an event");
}

}  // namespace troupe::gpu
