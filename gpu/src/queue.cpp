#include "queue.hpp"

#include <utility>

#include "fault.hpp"

namespace troupe::gpu {

Queue::Queue(Gpu& gpu) : gpu_(gpu), lane_(Lane::take(gpu.index())), fault_(gpu.new_fault(*lane_)) {
  fault_->keep_for(*lane_);
}

Queue& Queue::current(Device device) {
  DeviceQueue* queue = current_stream(device)->queue();
  if (queue == nullptr) throw Error("the current stream of {} has no queue on the device", device);
  return *static_cast<Queue*>(queue);
}

std::shared_ptr<const Marker> Queue::mark() {
  expect_live("recording an event");
  return lane_->mark();
}

std::shared_ptr<const Timestamp> Queue::timestamp() {
  expect_live("recording an event");
  return lane_->timestamp();
}

void Queue::wait(const Marker& marker) {
  expect_live("waiting for an event");
  lane_->wait(marker);
}

void Queue::synchronize() {
  expect_live("waiting for a stream");
  std::set<BlockPtr> faults{fault_};
  {
    const std::scoped_lock lock(mutex_);
    faults.merge(std::exchange(watched_, {}));
  }
  lane_->mark()->synchronize();

  Fault found;
  for (const BlockPtr& block : faults) {
    const std::scoped_lock lock(mutex_);
    Fault& fault = *reinterpret_cast<Fault*>(block->data());
    if (fault.kind != Fault::Kind::none) found = std::exchange(fault, {});
  }
  if (found.kind == Fault::Kind::none) return;
  if (found.kind == Fault::Kind::refusal) {
    throw InputError(fmt::format(fmt::runtime(found.message), found.index));
  }
  throw ShapeError("{} {} is outside [0, {})",
                   found.kind == Fault::Kind::index ? "the index" : "cross_entropy: the target",
                   found.index, found.bound);
}

void Queue::keep(const Storage& storage) {
  if (const auto* ours = dynamic_cast<const BlockStorage*>(&storage))
    ours->block()->keep_for(*lane_);
}

void Queue::watch(const BlockPtr& fault) {
  const std::scoped_lock lock(mutex_);
  watched_.insert(fault);
}

void Queue::run_in(Mode mode, const Backend::Work& work) {
  const Mode outer = std::exchange(mode_, mode);
  try {
    work();
  } catch (...) {
    mode_ = outer;
    throw;
  }
  mode_ = outer;
}

void Queue::expect_live(std::string_view operation) const {
  if (mode_.rehearsing || mode_.capture != nullptr) {
    throw Error("{} cannot be part of a captured graph; do it before or after", operation);
  }
}

}  // namespace troupe::gpu
