#include "troupe/tensor/stream.hpp"

#include <condition_variable>
#include <mutex>
#include <vector>

#include "troupe/tensor/backend.hpp"

namespace troupe {

struct Event::State {
  std::mutex mutex;
  std::condition_variable changed;
  bool complete = false;
  std::exception_ptr error;  // Fixed once `complete` is set.
  std::vector<Callback> callbacks;
};

Event::Event() : state_(std::make_shared<State>()) {}

void Event::complete(const std::exception_ptr& error) const {
  const std::shared_ptr<State> state = state_;  // Whoever waits may destroy this handle at once.
  std::vector<Callback> callbacks;
  {
    const std::scoped_lock lock(state->mutex);
    if (std::exchange(state->complete, true)) return;
    state->error = error;
    callbacks.swap(state->callbacks);
  }
  state->changed.notify_all();

  std::exception_ptr thrown;  // Held back, since a callback that never ran could hang its owner.
  for (const Callback& callback : callbacks) {
    try {
      callback(state->error);
    } catch (...) {
      if (!thrown) thrown = std::current_exception();
    }
  }
  if (thrown) std::rethrow_exception(thrown);
}

bool Event::is_complete() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->complete;
}

void Event::wait() const {
  std::unique_lock lock(state_->mutex);
  state_->changed.wait(lock, [this] { return state_->complete; });
  if (state_->error) std::rethrow_exception(state_->error);
}

void Event::then(Callback callback) const {
  {
    const std::scoped_lock lock(state_->mutex);
    if (!state_->complete) {
      state_->callbacks.push_back(std::move(callback));
      return;
    }
  }
  callback(state_->error);
}

namespace {
thread_local const UseStream* innermost = nullptr;
}

const StreamPtr& default_stream(Device device) { return backend(device).default_stream(); }

const StreamPtr& current_stream(Device device) {
  for (const UseStream* scope = innermost; scope != nullptr; scope = scope->outer_) {
    if (scope->stream_->device() == device) return scope->stream_;
  }
  return default_stream(device);
}

UseStream::UseStream(StreamPtr stream) : stream_(std::move(stream)), outer_(innermost) {
  if (!stream_) throw Error("UseStream: the stream is null");
  innermost = this;
}

UseStream::~UseStream() { innermost = outer_; }

}  // namespace troupe
