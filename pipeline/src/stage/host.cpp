#include "stage/host.hpp"

#include <chrono>
#include <map>

#include "protocol/exit_reason.hpp"
#include "stage/node_survey.hpp"
#include "stage/stage.hpp"
#include "transfer/ring.hpp"
#include "troupe/actors/active_jobs.hpp"

namespace troupe::pipeline {
namespace {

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

/// A stage that takes longer than this to leave its state is not waited for.
constexpr std::chrono::seconds longest_retirement(60);

struct ListingOverdue : LocalMessage {
  ListState request;
};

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
        [this](const ListState& request) { hold(request); },
        [this](const ListingOverdue& overdue) {
          const auto held = listings_.find(overdue.request.run);
          if (held == listings_.end() || held->second.id != overdue.request.id) return;
          tell_keeper(listings_.extract(held).mapped());
        },
        [this](const ReleaseState& request) {
          listings_.erase(request.run);
          tell_keeper(request);
        },
        [this](const EchoRequest& echo) { exchange_->send(echo.sender, EchoReply{}); },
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
    uint64_t run = 0;  // Of a stage that has started.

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
    const bool is_idle = active_jobs_->list().empty();
    node.new_stream(threads)->enqueue([exchange = exchange_, survey, is_idle] {
      try {
        exchange->send(survey.driver, answer(survey, exchange->node(), is_idle));
      } catch (...) {
        exchange->send(survey.driver, Failure{survey.epoch, survey.stage, current_error(), true});
      }
    });
  }

  void open(const Start& start) {
    const Job& job = start.job;
    const caf::actor stage = spawn_stage(std::make_shared<Stage>(*exchange_, job, start.stage));
    const Request& request =
        stages_[stage.id()] = {job.driver, job.epoch, start.stage, nullptr, job.run};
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
      send(stage, stop);
    } else {
      exchange_->send(stop.driver, Stopped{stop.epoch, stop.stage});
    }
  }

  void report_end(const caf::down_msg& down) {
    const Request stage = stages_.extract(down.source.id()).mapped();
    active_jobs_->end(stage.name());
    const std::string failure = failure_in(down.reason);
    if (!failure.empty()) exchange_->send(stage.driver, stage.failure(failure));
    if (listings_.contains(stage.run) && !is_retiring(stage.run)) {
      tell_keeper(listings_.extract(stage.run).mapped());
    }
  }

  /// Whether a stage of the run has been stopped or has lost its driver, and has yet to end.
  bool is_retiring(uint64_t run) const {
    return std::ranges::any_of(stages_, [&](const auto& stage) {
      return stage.second.run == run && !active_jobs_->contains(stage.second.name());
    });
  }

  void hold(const ListState& request) {
    if (!is_retiring(request.run)) {
      tell_keeper(request);
      return;
    }
    listings_[request.run] = request;
    delayed_send(this, longest_retirement, ListingOverdue{{}, request});
  }

  template <Message T>
  void tell_keeper(T message) {
    exchange_->send({exchange_->id(), keeper_name}, std::move(message));
  }

  Exchange* exchange_;
  ActiveJobs* active_jobs_;
  std::map<caf::actor_id, Request> stages_;
  std::map<uint64_t, Request> rivals_;
  std::map<uint64_t, ListState> listings_;  // Those that are held back, by run.
  uint64_t inquiries_ = 0;
};

}  // namespace

void register_host() {
  register_messages<Survey, Start, Run, Measure, Commit, Assign, Fetch, Sync, Forget, Reset, Stop,
                    Activations, Gradients, TiedGradient, TransferHeader, Surveyed, Done, Measured,
                    Fetched, Failure>();
  register_messages<StillThere, StillHere>();
  register_messages<Capture, Captured, ReadChunk, Chunk, Stopped, AskTime, Time>();
  register_messages<Probe, Probed, PeerLost, NodeLeaving, ExchangesStarted>();
  register_messages<Label, WriteShard, ShardWritten, Progress, EchoRequest, EchoReply>();
  Ring::register_messages();
  register_keeper();
  register_service(host_name, [](Exchange& exchange) -> caf::actor {
    return exchange.system().spawn<Host>(&exchange);
  });
}

}  // namespace troupe::pipeline
