#include "troupe/tensor/stream.hpp"

#include "core/capture.hpp"
#include "troupe/tensor/backend.hpp"

namespace troupe {
namespace {

thread_local const UseStream* innermost = nullptr;

class DirectStream final : public Stream, public std::enable_shared_from_this<DirectStream> {
 public:
  DirectStream(Device device, std::shared_ptr<DeviceQueue> queue)
      : device_(device), queue_(std::move(queue)) {}

  Device device() const override { return device_; }
  bool runs_inline() const override { return true; }
  DeviceQueue* queue() const override { return queue_.get(); }

  void enqueue(Task task) override {
    const UseStream current(shared_from_this());
    task();
  }

  Event record() override {
    Event event;
    event.complete_at(queue_ ? queue_->mark() : nullptr);
    return event;
  }

  void wait(const Event& event) override {
    (queue_ ? event.issued() : event).wait();
    if (const auto marker = event.marker(); marker && queue_) queue_->wait(*marker);
  }

  void synchronize() override {
    if (queue_) queue_->synchronize();
  }

 private:
  Device device_;
  std::shared_ptr<DeviceQueue> queue_;
};

}  // namespace

StreamPtr direct_stream(Device device, std::shared_ptr<DeviceQueue> queue) {
  return std::make_shared<DirectStream>(device, std::move(queue));
}

StreamPtr new_stream(Device device) { return direct_stream(device, backend(device).new_queue()); }

const StreamPtr& default_stream(Device device) { return backend(device).default_stream(); }

const StreamPtr& current_stream(Device device) {
  for (const UseStream* scope = innermost; scope != nullptr; scope = scope->outer_) {
    if (scope->stream_->device() == device) return scope->stream_;
  }
  return default_stream(device);
}

UseStream::UseStream(StreamPtr stream) : stream_(std::move(stream)), outer_(innermost) {
  if (!stream_) throw Error("UseStream: the stream is null");
  if (const Device device = stream_->device();
      Capture::on(device) != nullptr && stream_ != current_stream(device)) {
    refuse_capture(device, "use another stream", "keep to the current one");
  }
  innermost = this;
}

UseStream::~UseStream() { innermost = outer_; }

}  // namespace troupe
