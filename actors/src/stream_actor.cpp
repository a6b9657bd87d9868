#include "stream_actor.hpp"

#include "job_queue.hpp"

namespace troupe::actors {
namespace {

struct Enqueue : LocalMessage {
  JobQueue::Entry entry;
};

/// The event that the stream waits for has completed.
struct Signal : LocalMessage {};

struct Close : LocalMessage {};

/// Handles are weak, so that one which outlives its node does not keep the node from ending.
void tell(const caf::actor_addr& actor, auto message) {
  if (const auto alive = caf::actor_cast<caf::actor>(actor))
    caf::anon_send(alive, std::move(message));
}

thread_local const Stream* own_stream = nullptr;

class ActorStream final : public Stream {
 public:
  explicit ActorStream(caf::actor_addr actor) : actor_(std::move(actor)) {}

  Device device() const override { return {}; }
  bool runs_inline() const override { return own_stream == this; }
  void enqueue(Job job) override { tell(actor_, Enqueue{{}, std::move(job)}); }
  Event record() override { return mark(false); }
  void synchronize() override { mark(true).wait(); }

  void wait(const Event& event) override {
    if (runs_inline()) {
      event.wait();
    } else {
      tell(actor_, Enqueue{{}, JobQueue::Wait{event}});
    }
  }

 private:
  Event mark(bool clears_error) {
    Event event;
    if (runs_inline()) {
      event.complete();
    } else {
      tell(actor_, Enqueue{{}, JobQueue::Record(event, clears_error)});
    }
    return event;
  }

  caf::actor_addr actor_;
};

/// Detached: it has a thread of its own, on which it computes.
class StreamActor final : public caf::event_based_actor {
 public:
  StreamActor(caf::actor_config& config, int threads)
      : event_based_actor(config), threads_(threads) {}

  const char* name() const override { return "troupe.stream"; }
  void on_exit() override { queue_.clear(); }
  const StreamPtr& stream() const { return stream_; }

  caf::behavior make_behavior() override {
    own_stream = stream_.get();
    set_thread_budget(threads_);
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
          queue_.push(JobQueue::Record(drained, true));
        },
    };
  }

 private:
  int threads_;
  StreamPtr stream_ = std::make_shared<ActorStream>(address());
  JobQueue queue_{[self = address()](const Event& event) {
    event.then([self](const std::exception_ptr&) { tell(self, Signal{}); });
  }};
};

}  // namespace

StreamPtr spawn_stream(Exchange& exchange, int threads, Device device) {
  if (!device.is_cpu()) throw InputError("there are no streams on {}", device);
  const caf::actor actor = exchange.system().spawn<StreamActor, caf::detached>(threads);
  exchange.enroll(fmt::format("stream/{}", actor.id()), actor);
  const StreamPtr& stream = caf::actor_cast<StreamActor*>(actor)->stream();
  return {stream.get(), [stream, address = actor.address()](Stream*) { tell(address, Close{}); }};
}

}  // namespace troupe::actors
