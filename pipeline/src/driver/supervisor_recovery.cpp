// The supervisor when nodes are lost, and when they return.

#include <thread>

#include <fmt/ranges.h>

#include "driver/supervisor.hpp"

namespace troupe::pipeline {
namespace {

/// Holds a flag up for as long as it lasts.
class [[nodiscard]] Raised {
 public:
  explicit Raised(bool& flag) : flag_(&flag) { flag = true; }
  Raised(const Raised&) = delete;
  Raised& operator=(const Raised&) = delete;
  ~Raised() { *flag_ = false; }

 private:
  bool* flag_;
};

std::string layout_of(const Deployment& deployment) {
  const Job& job = deployment.job();
  return fmt::format("{}{} stage{} with layers cut as {}",
                     job.replicas > 1 ? fmt::format("{} replicas of ", job.replicas) : "",
                     job.depth(), job.depth() > 1 ? "s" : "", fmt::join(job.balance, ","));
}

}  // namespace

void Supervisor::supervise(const std::function<void()>& act) {
  if (is_recovering_) throw Error("the pipe cannot be used while it is recovering");
  for (int attempt = 0;; ++attempt) try {
      if (given_up_) std::rethrow_exception(given_up_);
      if (!deployment_) redeploy();
      act();
      return;
    } catch (const NodeLoss& loss) {
      retire(loss);
      if (recovery_.attempts <= 0) give_up(last_loss_);
      if (attempt == recovery_.attempts) {
        give_up(fmt::format("{}; {} recoveries have not brought the job any further", last_loss_,
                            attempt));
      }
    }
}

void Supervisor::give_up(const std::string& reason) {
  given_up_ = std::make_exception_ptr(
      NodeError(checkpoints_ ? fmt::format("{}; {}", reason, checkpoints_->refuge()) : reason));
  std::rethrow_exception(given_up_);
}

void Supervisor::retire(const NodeLoss& loss) {
  if (checkpoints_ && checkpoints_->is_writing()) try {
      checkpoints_->cancel();
      finish_checkpoint();
    } catch (const Error&) {
      captured_.reset();  // The one before serves.
    }
  std::vector<NodeLoss> losses;
  if (const auto old = std::exchange(deployment_, nullptr); old && recovery_.attempts > 0) {
    losses = old->stop();
  }
  if (losses.empty()) losses.push_back(loss);

  last_loss_.clear();
  for (const NodeLoss& each : losses) {
    const std::string fate = cluster_->fate(each.node());
    const std::string text = (fate.empty() ? each : each.with_cause(fate)).what();
    if (last_loss_.empty()) last_loss_ = text;
    if (recovery_.attempts <= 0) continue;
    announce(PipeEvent::Kind::loss, text);
    cluster_->replace(each.node());
  }
}

void Supervisor::redeploy() {
  const std::vector<int64_t> bases = journal_.bases();
  std::optional<Checkpoint> checkpoint;
  const auto base = std::ranges::find_if(bases, [&](int64_t steps) {
    return steps == Journal::start || (checkpoint = checkpoints_->open(steps));
  });
  if (base == bases.end()) {
    give_up(fmt::format("{}, and the steps so far cannot be replayed{}", last_loss_,
                        checkpoints_ ? "" : "; give the pipe a folder for checkpoints"));
  }

  try {
    const Raised recovering(is_recovering_);
    deploy(checkpoint ? &checkpoint->state : nullptr);
    replay_since(*base);
  } catch (const NodeLoss&) {
    throw;
  } catch (const Interrupted&) {
    deployment_.reset();
    throw;
  } catch (...) {
    deployment_.reset();
    give_up(fmt::format("{}, and the job cannot go on: {}", last_loss_, current_error()));
  }
}

void Supervisor::replay_since(int64_t base) {
  announce(PipeEvent::Kind::rollback, fmt::format("going on from step {}, on {}",
                                                  deployment_->steps(), layout_of(*deployment_)));
  for (const Journal::Entry& entry : journal_.since(base)) {
    heed_interrupt();
    if (entry.deed) entry.deed(*deployment_);
    if (entry.effect == Journal::Effect::step && on_replay_) on_replay_(deployment_->last_step());
  }
}

void Supervisor::deploy(const State* state) {
  const auto deadline = std::chrono::steady_clock::now() + 3 * cluster_->options().node.patience;
  take_back(false);
  while (true) try {
      if (cluster_->workers().empty()) throw TooFewNodes("no node is left");
      adopt(std::make_unique<Deployment>(*cluster_, spec_, state, first_steps_));
      return;
    } catch (const NodeBusy& busy) {
      if (!is_recovering_) throw;
      announce(PipeEvent::Kind::loss, busy.what());
      cluster_->replace(busy.node());
    } catch (const TooFewNodes& shortage) {
      announce(PipeEvent::Kind::warning,
               fmt::format("{}; waiting for one to return", shortage.what()));
      if (!await_return(deadline)) throw;
    }
}

bool Supervisor::await_return(std::chrono::steady_clock::time_point deadline) {
  while (std::chrono::steady_clock::now() < deadline) {
    if (!take_back(true).empty()) return true;
    heed_interrupt();
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  return false;
}

void Supervisor::adopt(std::unique_ptr<Deployment> deployment) {
  deployment_ = std::move(deployment);
  plan_ = deployment_->plan();
  job_ = deployment_->job();
}

// A node that answers may have died again, or have taken another driver's job.
std::vector<Cluster::Worker> Supervisor::take_back(bool in_need) {
  std::vector<Cluster::Worker> fit;
  for (const Cluster::Worker& worker : cluster_->take_back(in_need)) try {
      Coordinator(*cluster_, {worker}, 1).survey(spec_.devices);
      announce(PipeEvent::Kind::reunion, fmt::format("{} is back", worker.name));
      fit.push_back(worker);
    } catch (const StageError&) {
      cluster_->replace(worker.node);
    } catch (const NodeLoss&) {
      cluster_->replace(worker.node);
    }
  return fit;
}

// Through a checkpoint, so that no node holds two stages at once. Without a folder the state moves
// straight across, and the old stages go on if that fails.
void Supervisor::welcome_returned() {
  if (recovery_.attempts <= 0 || take_back(false).empty()) return;
  const size_t depth = std::max<size_t>(cluster_->workers().size() / job_.replicas, 1);
  if (std::min(depth * job_.replicas, cluster_->workers().size()) <= job_.nodes().size()) return;
  if (checkpoints_) {
    checkpoint();
    std::exchange(deployment_, nullptr)->stop();
    read(&Deployment::steps);  // Any call deploys anew.
    return;
  }
  try {
    const std::unique_ptr<Download> download = deployment_->capture();
    deployment_->sync();
    const State state = download->state();
    adopt(std::make_unique<Deployment>(*cluster_, spec_, &state, steps_));
    announce(PipeEvent::Kind::reunion, fmt::format("going on with {}", layout_of(*deployment_)));
  } catch (const NodeLoss& loss) {
    if (!job_.nodes().contains(loss.node())) cluster_->replace(loss.node());
    announce(PipeEvent::Kind::warning,
             fmt::format("the stages stay where they are: {}", loss.what()));
  } catch (const Error& error) {
    announce(PipeEvent::Kind::warning,
             fmt::format("the stages stay where they are: {}", error.what()));
  }
}

}  // namespace troupe::pipeline
