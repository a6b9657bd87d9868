// The supervisor while all goes well: its journal and its checkpoints.

#include "driver/supervisor.hpp"

#include <cstdio>
#include <cstring>

#include "partition/stage_weights.hpp"

namespace troupe::pipeline {
namespace {

void print_event(const PipeEvent& event) {
  if (event.kind == PipeEvent::Kind::checkpoint) return;
  std::fputs((printable(event.text) + "\n").c_str(), stderr);
}

}  // namespace

Supervisor::Supervisor(Cluster& cluster, const ModelSpec& model, const PipeOptions& options)
    : cluster_(&cluster),
      spec_(model, model.make(), options),
      recovery_(options.recovery),
      on_event_(options.on_event ? options.on_event : print_event),
      on_replay_(options.on_replay),
      first_steps_(options.steps_taken),
      steps_(options.steps_taken) {
  if (steps_ < 0) throw InputError("a pipe cannot have taken {} steps", steps_);
  if (cluster.options().in_process && cluster.options().nodes.empty()) recovery_.attempts = 0;
  if (!options.checkpoints.folder.empty()) {
    const Rounding rounding{options.microbatches, cluster.options().replicas,
                            cluster.options().threads, std::string(to_string(options.precision)),
                            options.devices.is_cuda() ? "cuda" : "cpu"};
    checkpoints_.emplace(options.checkpoints, spec_.job, rounding, on_event_);
  }
  begin_from(options);
  if (checkpoints_) interrupts_.emplace();
}

// A checkpoint that is under way is worth the wait.
Supervisor::~Supervisor() {
  try {
    if (deployment_) await_checkpoint();
  } catch (const std::exception& error) {
    announce(PipeEvent::Kind::warning, error.what());
  }
}

// A node that the user has named and that fails at once is a mistake to report, and not to hide.
void Supervisor::begin_from(const PipeOptions& options) {
  const auto resumed = checkpoints_ ? checkpoints_->resume(spec_.job.inventory) : std::nullopt;
  const Weights weights = recovery_.attempts > 0 ? pinned(options.weights) : options.weights;
  for (int attempt = 0; !deployment_; ++attempt) try {
      deploy(resumed ? &resumed->state : nullptr);
      if (!resumed && !weights.empty()) deployment_->load(weights);
    } catch (const NodeLoss& loss) {
      if (attempt >= recovery_.attempts || !cluster_->options().nodes.empty()) throw;
      retire(loss);
    }

  steps_ = deployment_->steps();
  if (recovery_.attempts > 0) journal_.add_base(resumed ? steps_ : Journal::start, journal_.end());
  if (resumed) {
    saved_changes_ = changes_;
    announce(PipeEvent::Kind::resume, fmt::format("resuming from {}", resumed->path.string()));
    return;
  }
  if (checkpoints_ && options.checkpoints.earlier == CheckpointOptions::Earlier::resume) {
    announce(PipeEvent::Kind::warning,
             fmt::format("{} has no checkpoint, so the run begins at its first step",
                         options.checkpoints.folder.string()));
  }
  if (weights.empty() || !keeps_journal()) return;
  journal_.add({Journal::Effect::weights, [weights](Deployment& again) { again.load(weights); }});
}

void Supervisor::announce(PipeEvent::Kind kind, const std::string& text) const {
  on_event_({kind, deployment_ ? deployment_->steps() : steps_, text});
}

bool Supervisor::keeps_journal() const {
  return recovery_.attempts > 0 && (checkpoints_ || !journal_.bases().empty());
}

void Supervisor::perform(const Journal::Deed& act, const std::function<Journal::Entry()>& entry) {
  supervise([&] {
    try {
      act(*deployment_);
    } catch (const StageError&) {
      if (deployment_->is_between_steps()) journal_.drop_gradients();
      throw;
    }
  });
  ++changes_;
  if (keeps_journal()) journal_.add(entry());
  trim_journal();
  if (steps_ == deployment_->steps()) return;
  steps_ = deployment_->steps();
  after_step();
}

// The older checkpoint serves only if the newer is damaged, so its entries are the first to go.
// Those since the newer one stay until the next is written, if there will be a next.
void Supervisor::trim_journal() {
  if (journal_.bytes() > recovery_.replay_bytes) journal_.keep_bases(checkpoints_ ? 1 : 0);
}

bool Supervisor::is_exposed() const {
  return recovery_.attempts > 0 &&
         (journal_.bases().empty() || journal_.bytes() > recovery_.replay_bytes);
}

void Supervisor::forget(uint64_t ticket) {
  if (deployment_) deployment_->forget(ticket);
  if (!keeps_journal()) return;
  journal_.add({Journal::Effect::gradients, [ticket](Deployment& again) { again.forget(ticket); }});
}

void Supervisor::load(const Weights& weights, bool is_lasting) {
  Weights given;
  int64_t bytes = 0;
  for (const TensorInfo& info : spec_.job.inventory) {
    const LazyTensor& tensor = given[info.owner.name] =
        find_weight(weights, info.owner.name, info.shape);
    if (!is_lasting) bytes += tensor.shape.product() * size_of(tensor.dtype);
  }
  const bool can_keep = keeps_journal() && bytes <= recovery_.replay_bytes;
  if (can_keep && is_lasting) given = pinned(std::move(given));
  for (auto& [name, tensor] : given) {
    if (can_keep && !is_lasting) tensor = LazyTensor::of(host_copy(tensor.read()));
  }
  const Journal::Deed deed = [given](Deployment& stages) { stages.load(given); };
  perform(deed, [&] {
    return Journal::Entry{Journal::Effect::weights, can_keep ? deed : nullptr, bytes};
  });
  if (can_keep) return;
  journal_.keep_bases(0);
  if (checkpoints_ && is_exposed()) checkpoint();
}

void Supervisor::after_step() {
  if (checkpoints_) {
    const bool is_due = checkpoints_->is_due(steps_);
    if (is_exposed()) {
      checkpoint();
    } else if (is_due || (checkpoints_->is_writing() && checkpoints_->is_done())) {
      supervise([&] {
        await_checkpoint();
        if (is_due) begin_checkpoint();
      });
    }
  }
  welcome_returned();
}

void Supervisor::checkpoint() {
  if (!checkpoints_) throw Error("checkpoint: the pipe's options name no folder for checkpoints");
  supervise([&] {
    await_checkpoint();
    if (saved_changes_ == changes_) return;
    begin_checkpoint();
    await_checkpoint();
  });
}

void Supervisor::begin_checkpoint() {
  captured_ = deployment_->is_between_steps() ? journal_.end() : journal_.settled();
  captured_changes_ = changes_;
  checkpoints_->begin(deployment_->capture());
}

// A stage that fails tells only the coordinator, so that must listen meanwhile.
void Supervisor::await_checkpoint() {
  if (!checkpoints_ || !checkpoints_->is_writing()) return;
  while (!checkpoints_->is_done(std::chrono::milliseconds(200))) deployment_->sync();
  finish_checkpoint();
}

void Supervisor::finish_checkpoint() {
  const int64_t steps = checkpoints_->finish();
  saved_changes_ = captured_changes_;
  if (captured_ && recovery_.attempts > 0) journal_.add_base(steps, *captured_);
  // As on disk. One that is no base may have replaced one that was.
  journal_.keep_bases(captured_ ? 2 : 0);
  trim_journal();
}

void Supervisor::heed_interrupt() {
  const int signal = interrupts_ ? troupe::detail::DeferInterrupts::take() : 0;
  if (signal == 0) return;
  if (!is_recovering_) checkpoint();
  throw Interrupted(signal, fmt::format("stopped by signal {} ({}) after step {}; {}", signal,
                                        ::strsignal(signal), steps_, checkpoints_->refuge()));
}

void Supervisor::borrow(const Loader& loader, bool reads_on) {
  if (checkpoints_) checkpoints_->use_loader(loader.identity(), reads_on);
}

void Supervisor::return_loader() {
  if (checkpoints_) {
    checkpoint();
  } else {
    read(&Deployment::sync);
  }
  lose_loader();
}

}  // namespace troupe::pipeline
