#include "stage/host.hpp"

#include <chrono>
#include <future>
#include <map>

#include "protocol/exit_reason.hpp"
#include "stage/stage.hpp"
#include "transfer/ring.hpp"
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
  Surveyed reply{.epoch = survey.epoch, .stage = survey.stage, .device = survey.device};
  if (survey.wraps) reply.device.index %= cuda_plugin().device_count();
  const DeviceInfo info = backend(reply.device).info();
  reply.gpu = info.uuid;
  if (info.free_bytes > 0 || reply.device.is_cuda()) reply.capacity.bytes = info.free_bytes;
  try {
    if (reply.device.is_cpu()) reply.capacity.speed = measure_speed();
  } catch (const OutOfMemory&) {
    reply.capacity.bytes = 0;  // Not even the test's matrices fit.
  }
  return reply;
}

/// Dials all the targets at once, so that it takes no longer than the patience.
Probed answer(const Probe& probe, Node& node, bool is_busy) {
  std::vector<std::future<NodeId>> dials;
  Probed reply{.id = probe.id, .busy = is_busy};
  for (const Cluster::Worker& target : probe.targets) {
    constexpr auto any_policy = std::launch::async | std::launch::deferred;
    dials.push_back(std::async(any_policy, [&] { return node.connect(target.address); }));
  }
  for (std::future<NodeId>& dial : dials) try {
      reply.reached.push_back(dial.get());
    } catch (const NodeError&) {
      continue;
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

/// Starts, monitors and stops a node's stages. It serves one driver at a time, with any number of
/// stages.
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
    set_down_handler([this](const caf::down_msg& down) { report_end(down); });
    return {
        [this](const Probe& probe) { run_probe(probe); },
        [this](const Survey& survey) {
          consider(
              {survey.driver, survey.epoch, survey.stage, [this, survey] { measure(survey); }});
        },
        [this](const Start& start) {
          consider(
              {start.job.driver, start.job.epoch, start.stage, [this, start] { open(start); }});
        },
        [this](const Stop& stop) { close(stop); },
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
  /// A survey for a stage, or its start.
  struct Request {
    Address driver;
    uint64_t epoch = 0;
    int stage = 0;
    std::function<void()> grant;

    std::string name() const { return stage_name(driver, epoch, stage); }
    Failure failure(std::string cause, bool busy = false) const {
      return {epoch, stage, std::move(cause), true, busy};
    }
  };

  std::optional<ActiveJob> obstacle(const Address& driver) const {
    for (const ActiveJob& active : active_jobs_->list()) {
      if (active.driver != driver.node) return active;
    }
    return std::nullopt;
  }

  void consider(Request request) {
    const std::optional<ActiveJob> active = obstacle(request.driver);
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
    if (const std::optional<ActiveJob> active = obstacle(request.driver)) {
      const std::string cause = fmt::format(
          "the node is busy with another driver's job: {}; wait for it, or use other nodes",
          to_string(*active));
      exchange_->send(request.driver, request.failure(cause, true));
      return;
    }
    request.grant();
  } catch (...) {
    exchange_->send(request.driver, request.failure(current_error()));
  }

  void run_probe(const Probe& probe) try {
    const bool is_busy = obstacle(probe.driver).has_value();
    exchange_->node().new_stream(1)->enqueue([exchange = exchange_, probe, is_busy] {
      exchange->send(probe.driver, answer(probe, exchange->node(), is_busy));
    });
  } catch (const std::exception&) {
    exchange_->send(probe.driver, Probed{probe.id});  // A node without a thread reaches nobody.
  }

  void measure(const Survey& survey) {
    Node& node = exchange_->node();
    const int threads =
        survey.threads > 0 ? survey.threads : node.stage_threads(survey.stages_on_host);
    node.new_stream(threads)->enqueue([exchange = exchange_, survey] {
      try {
        exchange->send(survey.driver, answer(survey));
      } catch (...) {
        exchange->send(survey.driver, Failure{survey.epoch, survey.stage, current_error(), true});
      }
    });
  }

  void open(const Start& start) {
    const Job& job = start.job;
    const caf::actor stage = spawn_stage(std::make_shared<Stage>(*exchange_, job, start.stage));
    const Request& request = stages_[stage.id()] = {job.driver, job.epoch, start.stage};
    active_jobs_->begin(request.name(), {.model = job.model.name,
                                         .stage = start.stage,
                                         .stages = job.mesh.stages(),
                                         .driver = job.driver.node});
    monitor(stage);
  }

  void close(const Stop& stop) {
    const std::string name = stage_name(stop.driver, stop.epoch, stop.stage);
    std::erase_if(rivals_, [&](const auto& rival) { return rival.second.name() == name; });
    active_jobs_->end(name);
    if (const caf::actor stage = exchange_->find(name)) {
      send_exit(stage, caf::exit_reason::user_shutdown);
    } else {
      exchange_->send(stop.driver, Stopped{stop.epoch, stop.stage});
    }
  }

  void report_end(const caf::down_msg& down) {
    const Request stage = stages_.extract(down.source.id()).mapped();
    active_jobs_->end(stage.name());
    const std::string failure = failure_in(down.reason);
    if (!failure.empty()) exchange_->send(stage.driver, stage.failure(failure));
  }

  Exchange* exchange_;
  ActiveJobs* active_jobs_;
  std::map<caf::actor_id, Request> stages_;
  std::map<uint64_t, Request> rivals_;
  uint64_t inquiries_ = 0;
};

}  // namespace

void register_host() {
  register_messages<Survey, Start, Run, Measure, Commit, Assign, Fetch, Sync, Forget, Reset, Stop,
                    Activations, Gradients, TiedGradient, TransferHeader, Surveyed, Done, Measured,
                    Fetched, Failure>();
  register_messages<StillThere, StillHere>();
  register_messages<Capture, Captured, ReadChunk, Chunk, Stopped, AskTime, Time>();
  register_messages<Probe, Probed, PeerLost, NodeLeaving>();
  Ring::register_messages();
  register_service(host_name, [](Exchange& exchange) -> caf::actor {
    return exchange.system().spawn<Host>(&exchange);
  });
}

}  // namespace troupe::pipeline
