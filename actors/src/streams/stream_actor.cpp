#include "streams/stream_actor.hpp"

#include <latch>

#include "limits/limits.hpp"
#include "limits/spawn_scope.hpp"
#include "streams/task_queue.hpp"

namespace troupe::actors {
namespace {

struct Enqueue : LocalMessage {
  TaskQueue::Entry entry;
};

/// The event that the stream waits for has completed.
struct Signal : LocalMessage {};

struct Close : LocalMessage {};

/// Streams hold weak handles, so that a stream which outlives its node does not keep the node from
/// ending.
void tell(const caf::actor_addr& actor, auto message) {
  if (const auto alive = caf::actor_cast<caf::actor>(actor))
    caf::anon_send(alive, std::move(message));
}

/// OpenMP would start its threads at the first large kernel, when tensors may have taken the room
/// for their stacks.
void start_compute_threads(int threads) {
  set_thread_budget(threads);
#pragma omp parallel
  {
#pragma omp barrier
  }
}

thread_local const Stream* own_stream = nullptr;

/// On the actor's own thread it forwards to `direct`. On other threads it sends the actor messages.
class ActorStream final : public Stream {
 public:
  ActorStream(caf::actor_addr actor, StreamPtr direct)
      : actor_(std::move(actor)), direct_(std::move(direct)) {}

  Device device() const override { return direct_->device(); }
  DeviceQueue* queue() const override { return direct_->queue(); }
  bool runs_inline() const override { return own_stream == this; }
  void enqueue(Task task) override { tell(actor_, Enqueue{{}, std::move(task)}); }
  Event record() override { return runs_inline() ? direct_->record() : mark(false); }

  void synchronize() override {
    if (runs_inline()) {
      direct_->synchronize();
    } else {
      mark(true).wait();
    }
  }

  void wait(const Event& event) override {
    if (runs_inline()) {
      direct_->wait(event);
    } else {
      tell(actor_, Enqueue{{}, TaskQueue::Wait{event}});
    }
  }

 private:
  Event mark(bool clears_error) {
    Event event;
    tell(actor_, Enqueue{{}, TaskQueue::Record(event, clears_error)});
    return event;
  }

  caf::actor_addr actor_;
  StreamPtr direct_;
};

/// Detached: it has a thread of its own, on which it computes or issues a GPU's kernels.
class StreamActor final : public caf::event_based_actor {
 public:
  StreamActor(caf::actor_config& config, int threads, StreamPtr direct)
      : event_based_actor(config), threads_(threads), direct_(std::move(direct)) {}

  const char* name() const override { return "troupe.stream"; }
  void on_exit() override { queue_.clear(); }
  const StreamPtr& stream() const { return stream_; }
  void await_compute_threads() const { has_compute_threads_.wait(); }

  caf::behavior make_behavior() override {
    own_stream = stream_.get();
    set_exception_handler([](caf::scheduled_actor* self, std::exception_ptr& error) {
      exit_if_out_of_resources();
      return default_exception_handler(self, error);
    });
    start_compute_threads(threads_);
    has_compute_threads_.count_down();
    return {
        [this](Enqueue& message) {
          const UseStream current(stream_);
          queue_.push(std::move(message.entry));
        },
        [this](Signal) {
          const UseStream current(stream_);
          queue_.resume();
        },
        [this](Close) {
          const Event drained;
          drained.then([this](const std::exception_ptr&) { quit(); });
          queue_.push(TaskQueue::Record(drained, true));
        },
    };
  }

 private:
  int threads_;
  std::latch has_compute_threads_{1};
  StreamPtr direct_;
  StreamPtr stream_ = std::make_shared<ActorStream>(address(), direct_);
  TaskQueue queue_{[self = address()](const Event& event) {
                     event.then([self](const std::exception_ptr&) { tell(self, Signal{}); });
                   },
                   direct_};
};

}  // namespace

StreamPtr spawn_stream(Exchange& exchange, int threads, Device device) {
  const StreamPtr direct = new_stream(device);
  require_threads(threads);
  const SpawnScope scope;
  caf::actor actor;
  try {
    actor = exchange.system().spawn<StreamActor, caf::detached>(threads, direct);
  } catch (...) {
    exit_if_out_of_resources();  // CAF would wait for ever for an actor that has no thread.
    throw;
  }
  // Otherwise the next stream could take the room that was just found for OpenMP's threads.
  if (threads > 1) caf::actor_cast<StreamActor*>(actor)->await_compute_threads();
  exchange.enroll(fmt::format("stream/{}", actor.id()), actor);
  const StreamPtr& stream = caf::actor_cast<StreamActor*>(actor)->stream();
  return {stream.get(), [stream, address = actor.address()](Stream*) { tell(address, Close{}); }};
}

}  // namespace troupe::actors
