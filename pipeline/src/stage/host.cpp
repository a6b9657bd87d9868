#include "stage/host.hpp"

#include <chrono>
#include <map>

#include "stage/stage.hpp"
#include "troupe/actors/active_jobs.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/matmul.hpp"
#include "troupe/tensor/plugin.hpp"

namespace troupe::pipeline {
namespace {

/// Matrix products per second on the calling stream.
double measure_speed() {
  double speed = 0;
  const Tensor x = ones({384, 384});
  for (int trial = 0; trial < 12; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    matmul(x, x);
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    speed = std::max(speed, 1 / took.count());
  }
  return speed;
}

Surveyed answer(const Survey& survey) {
  Surveyed reply{.stage = survey.stage, .device = survey.device};
  if (survey.wraps) reply.device.index %= cuda_plugin().device_count();
  const DeviceInfo info = backend(reply.device).info();
  reply.uuid = info.uuid;
  if (info.free_bytes > 0 || reply.device.is_cuda()) reply.capacity.bytes = info.free_bytes;
  try {
    if (reply.device.is_cpu()) reply.capacity.speed = measure_speed();
  } catch (const OutOfMemory&) {
    reply.capacity.bytes = 0;  // Not even the test's matrices fit.
  }
  return reply;
}

/// From a host to that of its driver, which answers with `StillHere`.
struct StillThere {
  Address host;
  uint64_t rival = 0;
  TROUPE_MESSAGE("pipeline.still-there", host, rival)
};

struct StillHere {
  uint64_t rival = 0;
  TROUPE_MESSAGE("pipeline.still-here", rival)
};

/// Longer than the default patience, by which a silent driver is lost.
constexpr std::chrono::seconds longest_inquiry(15);

/// Serves one driver at a time, with any number of stages.
///
/// The news of a driver's death may come after the next driver does. So a rival is turned away only
/// once the present driver has shown that it lives.
class Host final : public caf::event_based_actor {
 public:
  Host(caf::actor_config& config, Exchange* exchange)
      : event_based_actor(config),
        exchange_(exchange),
        active_jobs_(&exchange->node().active_jobs()) {}

  const char* name() const override { return "troupe.host"; }

  caf::behavior make_behavior() override {
    return {
        [this](const Survey& survey) {
          consider({survey.coordinator, survey.stage, [this, survey] { measure(survey); }});
        },
        [this](const Start& start) {
          consider({start.job.coordinator, start.stage, [this, start] { open(start); }});
        },
        [this](const StillThere& asked) { exchange_->send(asked.host, StillHere{asked.rival}); },
        [this](const StillHere& answer) {
          if (const auto rival = rivals_.extract(answer.rival)) decide(rival.mapped());
        },
        [this](const NodeLost&) {
          for (auto& [number, rival] : std::exchange(rivals_, {})) consider(std::move(rival));
        },
    };
  }

 private:
  struct Request {
    Address coordinator;
    int stage = 0;
    std::function<void()> grant;
  };

  std::optional<ActiveJob> obstacle(const Request& request) const {
    for (const ActiveJob& active : active_jobs_->list()) {
      if (active.driver != request.coordinator.node) return active;
    }
    return std::nullopt;
  }

  void consider(Request request) {
    const std::optional<ActiveJob> active = obstacle(request);
    if (!active) {
      decide(request);
      return;
    }
    rivals_[++inquiries_] = std::move(request);
    exchange_->watch(active->driver, caf::actor_cast<caf::actor>(this));
    exchange_->send({active->driver, host_name},
                    StillThere{{exchange_->id(), host_name}, inquiries_});
    delayed_send(this, longest_inquiry, StillHere{inquiries_});
  }

  void decide(const Request& request) try {
    if (const std::optional<ActiveJob> active = obstacle(request)) {
      const std::string cause = fmt::format(
          "the node is busy with another driver's job: {}; wait for it, or use other nodes",
          to_string(*active));
      exchange_->send(request.coordinator,
                      Failure{.stage = request.stage, .cause = cause, .fatal = true, .busy = true});
      return;
    }
    request.grant();
  } catch (...) {
    exchange_->send(request.coordinator,
                    Failure{.stage = request.stage, .cause = current_error(), .fatal = true});
  }

  void measure(const Survey& survey) {
    exchange_->node().new_stream(survey.threads)->enqueue([exchange = exchange_, survey] {
      try {
        exchange->send(survey.coordinator, answer(survey));
      } catch (...) {
        exchange->send(survey.coordinator,
                       Failure{.stage = survey.stage, .cause = current_error(), .fatal = true});
      }
    });
  }

  void open(const Start& start) {
    const Job& job = start.job;
    const std::string name = job.stage_address(start.stage).name;
    spawn_stage(std::make_shared<Stage>(*exchange_, job, start.stage));
    if (const caf::actor stage = exchange_->find(name)) {
      active_jobs_->begin(name, {.model = job.model.name,
                                 .stage = start.stage,
                                 .stages = static_cast<int>(job.workers.size()),
                                 .driver = job.coordinator.node});
      stage->attach_functor([active_jobs = active_jobs_, name] { active_jobs->end(name); });
    }
  }

  Exchange* exchange_;
  ActiveJobs* active_jobs_;
  std::map<uint64_t, Request> rivals_;
  uint64_t inquiries_ = 0;
};

}  // namespace

void register_host() {
  register_messages<NodeLost, Survey, Start, Run, Measure, Commit, Assign, Fetch, Sync, Forget,
                    Reset, Stop, Activations, Gradients, TiedGradient, TransferHeader, Surveyed,
                    Done, Measured, Fetched, Failure>();
  register_messages<StillThere, StillHere>();
  register_messages<Capture, Captured, ReadChunk, Release, Stopped, AskTime, Time>();
  Ring::register_messages();
  register_service(host_name, [](Exchange& exchange) -> caf::actor {
    return exchange.system().spawn<Host>(&exchange);
  });
}

}  // namespace troupe::pipeline
