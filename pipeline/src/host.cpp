#include "host.hpp"

#include <chrono>

#include "stage.hpp"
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

/// Serves one driver at a time, with any number of stages.
class Host final : public caf::event_based_actor {
 public:
  Host(caf::actor_config& config, Exchange* exchange)
      : event_based_actor(config), exchange_(exchange) {}

  const char* name() const override { return "troupe.host"; }

  caf::behavior make_behavior() override {
    return {
        [this](const Survey& survey) {
          guarded(survey.coordinator, survey.stage, [&] { measure(survey); });
        },
        [this](const Start& start) {
          guarded(start.job.coordinator, start.stage, [&] { open(start); });
        },
    };
  }

 private:
  void guarded(const Address& coordinator, int stage, const auto& act) try {
    std::erase_if(stages_, [this](const std::string& name) { return !exchange_->find(name); });
    if (!stages_.empty() && coordinator.node != driver_) {
      throw Error("the node is busy with another driver's job");
    }
    act();
  } catch (...) {
    exchange_->send(coordinator, Failure{.stage = stage, .cause = current_error(), .fatal = true});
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
    spawn_stage(std::make_shared<Stage>(*exchange_, start.job, start.stage));
    driver_ = start.job.coordinator.node;
    stages_.push_back(start.job.stage_address(start.stage).name);
  }

  Exchange* exchange_;
  NodeId driver_ = 0;
  std::vector<std::string> stages_;
};

}  // namespace

void register_host() {
  register_messages<NodeLost, Survey, Start, Run, Measure, Commit, Assign, Fetch, Sync, Forget,
                    Reset, Stop, Activations, Gradients, TiedGradient, Manifest, Surveyed, Done,
                    Measured, Fetched, Failure>();
  register_service(host_name, [](Exchange& exchange) -> caf::actor {
    return exchange.system().spawn<Host>(&exchange);
  });
}

}  // namespace troupe::pipeline
