// The driver while all goes well: its calls, its journal and its checkpoints.

#include "driver/driver.hpp"

#include <algorithm>
#include <cstring>

#include "checkpoint/folder.hpp"
#include "protocol/exit_reason.hpp"
#include "troupe/actors/interrupt.hpp"

namespace troupe::pipeline {

Driver::Driver(const PipeSpec& spec, DriverSettings settings, double now)
    : spec_(&spec),
      settings_(std::move(settings)),
      out_{settings_.self, now},
      membership_(membership_effects_, settings_.places, settings_.in_service, settings_.patience) {
  Version first{out_.new_version_id(), steps_, settings_.source_origins};
  for (uint64_t& origin : first.origins) {
    if (settings_.resumes && origin == Version::from_seed) origin = first.id;
  }
  using enum Journal::Base::Kind;
  journal_.add_base({settings_.resumes ? checkpoint : start, std::move(first), journal_.end()});
  checkpoints_.run_begun = checkpoints_.last_begun = now;
  checkpoints_.sourced = settings_.sourced;
  if (!settings_.resumes) return;
  checkpoints_.newest = steps_;
  saved_changes_ = changes_;
}

std::vector<DriverCommand> Driver::handle(double now, DriverEvent event) {
  out_.now = now;
  receive(event);
  if (const auto result = writer_.take_result()) finish_checkpoint(*result);
  while (advance()) {
  }
  return std::exchange(out_.commands, {});
}

void Driver::receive(DriverEvent& event) {
  const auto poll = [this] {
    if (can_recover() || !has_started_) membership_.poll();
  };
  std::visit(Overloaded{[&](Call& call) {
                          checkpoints_.must_finish |= call.checkpoint;
                          note_load(call);
                          call_ = std::move(call);
                          call_begun_ = out_.now;
                          if (first_size_ == 0) first_size_ = membership_.listed();
                          if (!has_started_) poll();
                        },
                        [&](DropForward& drop) {
                          if (deployment_ && state_ != State::stopping) deployment_->begin(drop);
                          record(drop);
                        },
                        [&](Signalled& signalled) { signal_ = call_ ? signalled.signal : 0; },
                        [&](LoaderChanged& changed) {
                          journal_.forget_loader();
                          if (changed.loader) checkpoints_.loader = *changed.loader;
                        },
                        [&](Tick&) { poll(); },
                        [&](Connected& connected) {
                          if (auto warning = membership_.note_dial(
                                  connected.place, connected.worker, connected.failure)) {
                            announce(PipeEvent::Kind::warning, *std::move(warning));
                          }
                          poll();
                        },
                        [&](NodesListed& listed) { on_listed(listed), poll(); },
                        [&](StateListed& listing) { stores_.receive(listing); },
                        [&](ShardWritten& written) { writer_.receive(written); },
                        [&](Probed& probed) {
                          membership_.note_probe(probed.id, probed.reached, probed.busy);
                          poll();
                        },
                        [&](NodeLeaving& leaving) { on_leaving(leaving.node); },
                        [&](NodeLost& lost) { on_node_lost(lost); },
                        [&](PeerLost& lost) { on_peer_lost(lost); },
                        [&](Failure& failure) { on_failure(failure); },
                        [&](ReadDone& read) { on_read(std::move(read)); },
                        [&](Captured& captured) { writer_.receive(captured); },
                        [&](Chunk& chunk) { writer_.receive(std::move(chunk)); },
                        [&](Written& written) { writer_.receive(written); },
                        [&](auto& report) {
                          if (deployment_) deployment_->receive(std::move(report));
                        }},
             event);
}

bool Driver::advance() {
  if (call_ && call_->close) return close();
  // A move ends first, since only its stages can save the steps since the last checkpoint.
  const bool must_end_move = move_.is_under_way && !is_saved() && state_ != State::waiting;
  if (signal_ != 0 && state_ != State::stopped && is_recovering() && !must_end_move) {
    call_->signal = signal_;
    return reply() && stop_stages();
  }
  switch (state_) {
    case State::stopped:
      return when_stopped();
    case State::opening:
      return false;
    case State::choosing:
      return when_choosing();
    case State::waiting:
      return when_waiting();
    case State::surveying:
      return when_surveying();
    case State::locating:
      return when_locating();
    case State::building:
      return when_building();
    case State::replaying:
      return when_replaying();
    case State::ready:
      return when_ready();
    case State::working:
      return when_working();
    case State::saving:
      return when_saving();
    case State::stopping:
      return when_stopping();
    case State::failed:
      return call_ && reply(fatal_);
  }
  return false;
}

// A run that ends in the middle of a recovery or with an error may be resumed from the nodes.
bool Driver::close() {
  if (!writer_.is_idle()) return false;
  const bool is_cut_short = state_ != State::ready || checkpoints_.has_failed;
  const bool keeps_state =
      is_cut_short && has_folder() && !is_saved() && !settings_.places.front().is_local;
  if (deployment_) deployment_->stop(keeps_state);
  stores_.release({out_.self.node});
  std::set<NodeId> nodes = membership_.staying();
  nodes.insert(stores_.nodes().begin(), stores_.nodes().end());
  stores_.release(nodes, keeps_state);
  state_ = State::failed;
  return reply(checkpoints_.error);
}

bool Driver::enter(State state) {
  state_ = state;
  return true;
}

bool Driver::reply(std::exception_ptr error) {
  if (const int signal = call_->signal; signal != 0 && !error) {
    error = std::make_exception_ptr(
        Interrupted(signal, fmt::format("stopped by signal {} ({}) after step {}; {}", signal,
                                        ::strsignal(signal), steps_, where_to_resume())));
  }
  outcome_.error = std::move(error);
  out_.emit(Reply{std::exchange(outcome_, {}), steps_, call_->signal != 0});
  call_.reset();
  recovery_.wait_deadline.reset();
  signal_ = recovery_.count = 0;
  has_started_ = true;
  return true;
}

void Driver::announce(PipeEvent::Kind kind, std::string text, std::optional<int64_t> step) {
  out_.emit(PipeEvent{kind, step.value_or(steps_), std::move(text)});
}

bool Driver::when_ready() {
  const Effect effect = call_ && call_->operation ? effect_of(*call_->operation) : Effect::none;
  if (checkpoints_.error && call_ && (call_->checkpoint || effect != Effect::none)) {
    checkpoints_.must_finish = false;
    return reply(std::exchange(checkpoints_.error, nullptr));
  }
  consider_moving();
  if (is_saved()) checkpoints_.must_finish = checkpoints_.must_begin = false;
  // Until the first call has ended, the stages may lack their first weights.
  if (has_started_ && (checkpoints_.must_finish || checkpoints_.must_begin))
    return enter(State::saving);
  if (move_.is_wanted) {
    if (!writer_.is_idle()) return false;
    add_base_in_memory(journal_.present());
    move_.is_under_way = true;
    move_.begun = out_.now;
    return stop_stages();
  }

  if (!call_) return false;
  if (!call_->operation) return reply();
  if (effect == Effect::weights && writer_.is_reading()) return false;
  // The layers of a node that leaves would otherwise move twice, or wait for nodes on the disk.
  if (effect != Effect::none && membership_.awaits_newcomers() && !leaving_workers().empty()) {
    return false;
  }
  deployment_->begin(*call_->operation);
  return enter(State::working);
}

std::optional<Outcome> Driver::take_outcome() {
  if (deployment_->phase() == Deployment::Phase::deciding && !writer_.holds_back_update() &&
      !deployment_->backups().holds_back_update()) {
    deployment_->commit();
  }
  return deployment_->take_outcome();
}

bool Driver::when_working() {
  std::optional<Outcome> outcome = take_outcome();
  if (!outcome) return false;
  Operation operation = *std::exchange(call_->operation, std::nullopt);
  const Effect effect = effect_of(operation);
  if (const std::exception_ptr error = outcome->error) {
    if (!deployment_->has_gradients()) journal_.drop_gradients();
    reply(error);
    if (effect != Effect::weights) return enter(State::ready);
    if (can_recover() && journal_.has_durable_base()) return stop_stages();  // Undoes half a load.
    outcome = Outcome{};
    std::get<LoadState>(operation).is_repeatable = false;
  }

  outcome_ = *std::move(outcome);
  steps_ = deployment_->steps();
  if (effect == Effect::weights) deployment_->label(std::get<LoadState>(operation));
  if (effect != Effect::none) ++changes_;
  if (effect != Effect::none) record(std::move(operation));
  if (effect == Effect::step || effect == Effect::weights) add_base_in_memory(journal_.present());
  if (effect == Effect::step) {
    step_seconds_ = out_.now - call_begun_;
    deployment_->report(progress_);
    if (!leaving_workers().empty()) move_.save_at = out_.wake_in(1);
  }
  if (has_folder() && call_ && (effect == Effect::step || effect == Effect::weights)) {
    const bool needs_base =
        !journal_.has_durable_base() || journal_.bytes() > settings_.recovery.replay_bytes;
    checkpoints_.must_finish = can_recover() && needs_base;
    checkpoints_.must_begin |= effect == Effect::step && is_checkpoint_due();
  }
  return enter(State::ready);
}

void Driver::record(Operation operation) {
  const auto* load = std::get_if<LoadState>(&operation);
  if (!can_recover() || (load != nullptr && !load->is_repeatable)) {
    journal_.add(AwaitStages{});
    journal_.drop_all_bases();
  } else {
    const bool may_trim = !holds<DropForward>(operation);  // That may come during a replay.
    journal_.add(std::move(operation));
    if (may_trim) trim_journal();
  }
}

void Driver::add_base_in_memory(Journal::Position position) {
  if (!can_recover() || deployment_->has_gradients()) return;
  journal_.add_base({Journal::Base::Kind::memory, deployment_->version(), position});
  std::set<uint64_t> versions = deployment_->backups().versions();
  versions.insert(deployment_->version().id);
  journal_.keep_bases_in_memory(versions);
}

// The older checkpoint serves only if the newer is damaged, so its entries are the first to go.
// Those since the newer one stay until the next is written, if there will be a next.
void Driver::trim_journal() {
  const auto is_too_large = [this] { return journal_.bytes() > settings_.recovery.replay_bytes; };
  if (is_too_large()) journal_.keep_newest_durable_bases(has_folder() ? 1 : 0);
  if (is_too_large() && !has_folder()) journal_.drop_all_bases();
}

// Checkpoints may take a twentieth of the time. The quicker of the last two sets the cadence, so
// that a pause or a stall in one does not put off the next.
bool Driver::is_checkpoint_due() const {
  if (settings_.checkpoint_every > 0) return steps_ % settings_.checkpoint_every == 0;
  const double interval =
      std::max(std::clamp((out_.now - checkpoints_.run_begun) / 10, 10.0, 600.0),
               20 * std::ranges::min(checkpoints_.last_seconds));
  return writer_.is_idle() && out_.now - checkpoints_.last_begun >= interval;
}

// Checkpoints hold a frozen weight once a load has been asked to replace it, however that ends.
void Driver::note_load(const Call& call) {
  const auto* load = call.operation ? std::get_if<LoadState>(&*call.operation) : nullptr;
  if (load == nullptr) return;
  for (const StateItem& item : load->items) checkpoints_.sourced.erase(item.name);
}

bool Driver::when_saving() {
  if (!writer_.is_idle()) return false;
  if (is_saved() || !(checkpoints_.must_finish || checkpoints_.must_begin)) {
    return enter(State::ready);
  }
  const std::optional<Journal::Position> position = journal_.mark(deployment_->has_gradients());
  checkpoints_.must_begin = false;
  if (!position && !checkpoints_.must_finish) return enter(State::ready);  // It would be no base.
  checkpoints_.writing = {changes_, position, deployment_->version()};
  checkpoints_.last_begun = out_.now;
  writer_.begin(deployment_->job(), {.steps = steps_, .loader = checkpoints_.loader},
                checkpoints_.sourced, checkpoints_.newest);
  return !checkpoints_.must_finish && enter(State::ready);
}

void Driver::finish_checkpoint(const CheckpointWriter::Result& result) {
  const auto& [changes, position, version] = checkpoints_.writing;
  const int64_t steps = version.steps;
  checkpoints_.has_failed = result.error != nullptr;
  if (result.error) {
    const std::string cause = error_text(result.error);
    checkpoints_.must_finish = checkpoints_.must_begin = move_.is_wanted = false;
    move_.not_before = out_.now + 6 * settings_.patience;
    if (has_folder()) {
      checkpoints_.error = std::make_exception_ptr(
          Error("the checkpoint of step {} has failed: {}; {}", steps, cause, where_to_resume()));
    } else {
      announce(PipeEvent::Kind::warning, "the stages stay where they are: " + cause);
    }
  }
  if (!result.is_published) return;

  saved_changes_ = changes;
  checkpoints_.newest = steps;
  checkpoints_.last_seconds = {checkpoints_.last_seconds[1], result.seconds};
  // The journal keeps a base for each checkpoint on disk. A checkpoint without a position in the
  // journal is no base, and it may have overwritten the newest base, so then none is kept.
  if (position && can_recover()) {
    journal_.add_base({Journal::Base::Kind::checkpoint, version, *position});
  }
  journal_.keep_newest_durable_bases(position ? 1 + static_cast<int>(has_folder()) : 0);
  trim_journal();
  if (!has_folder()) return;
  const std::string path = checkpoint_path(settings_.folder, steps);
  announce(PipeEvent::Kind::checkpoint, fmt::format("wrote {} in {:.1f} s", path, result.seconds),
           steps);
}

std::string Driver::where_to_resume() const {
  if (!checkpoints_.newest) return "there is no whole checkpoint yet";
  return "the run can be resumed from " +
         checkpoint_path(settings_.folder, *checkpoints_.newest).string();
}

}  // namespace troupe::pipeline
