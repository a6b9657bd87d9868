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
      membership_(out_, settings_.places, settings_.in_service, settings_.patience) {
  journal_.add_base(settings_.resumes ? steps_ : Journal::start, journal_.end());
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
                        [&](Connected& connected) { membership_.receive(connected), poll(); },
                        [&](Probed& probed) { membership_.receive(probed), poll(); },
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
  if (call_ && call_->close) {
    if (!writer_.is_idle()) return false;
    if (deployment_) deployment_->stop();
    state_ = State::failed;
    return reply(checkpoints_.error);
  }
  if (signal_ != 0 && state_ != State::stopped && is_recovering()) {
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
  if (should_move()) recovery_.is_moving = checkpoints_.must_finish = true;
  if (is_saved()) checkpoints_.must_finish = checkpoints_.must_begin = false;
  // Until the first call has ended, the stages may lack their first weights.
  if (has_started_ && (checkpoints_.must_finish || checkpoints_.must_begin))
    return enter(State::saving);
  if (recovery_.is_moving && !journal_.bases().empty()) return stop_stages();
  recovery_.is_moving = false;

  if (!call_) return false;
  if (!call_->operation) return reply();
  if (effect == Effect::weights && writer_.is_reading()) return false;
  deployment_->begin(*call_->operation);
  return enter(State::working);
}

std::optional<Outcome> Driver::take_outcome() {
  if (deployment_->phase() == Deployment::Phase::deciding && !writer_.holds_back_update()) {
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
    if (can_recover() && !journal_.bases().empty()) return stop_stages();  // Undoes half a load.
    ++changes_;
    return enter(State::ready);
  }

  outcome_ = *std::move(outcome);
  steps_ = deployment_->steps();
  if (effect != Effect::none) ++changes_;
  if (effect != Effect::none) record(std::move(operation));
  if (has_folder() && (effect == Effect::step || effect == Effect::weights)) {
    const bool needs_base =
        journal_.bases().empty() || journal_.bytes() > settings_.recovery.replay_bytes;
    checkpoints_.must_finish = can_recover() && needs_base;
    checkpoints_.must_begin |= effect == Effect::step && is_checkpoint_due();
  }
  return enter(State::ready);
}

void Driver::record(Operation operation) {
  const auto* load = std::get_if<LoadState>(&operation);
  if (!can_recover() || (load != nullptr && !load->is_repeatable)) {
    journal_.add(AwaitStages{});
    journal_.keep_bases(0);
  } else if (has_folder() || !journal_.bases().empty()) {
    const bool may_trim = !holds<DropForward>(operation);  // That may come during a replay.
    journal_.add(std::move(operation));
    if (may_trim) trim_journal();
  }
}

// The older checkpoint serves only if the newer is damaged, so its entries are the first to go.
// Those since the newer one stay until the next is written, if there will be a next.
void Driver::trim_journal() {
  if (journal_.bytes() > settings_.recovery.replay_bytes) journal_.keep_bases(has_folder() ? 1 : 0);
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
  if (load == nullptr || load->weights == settings_.source) return;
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
  checkpoints_.writing = {steps_, changes_, position};
  checkpoints_.last_begun = out_.now;
  writer_.begin(deployment_->job(), {.steps = steps_, .loader = checkpoints_.loader},
                checkpoints_.sourced, checkpoints_.newest);
  return !checkpoints_.must_finish && enter(State::ready);
}

void Driver::finish_checkpoint(const CheckpointWriter::Result& result) {
  const auto& [steps, changes, position] = checkpoints_.writing;
  if (result.error) {
    const std::string cause = error_text(result.error);
    checkpoints_.must_finish = checkpoints_.must_begin = recovery_.is_moving = false;
    recovery_.next_move = out_.now + 6 * settings_.patience;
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
  if (position && can_recover()) journal_.add_base(steps, *position);
  journal_.keep_bases(position ? 1 + static_cast<int>(has_folder()) : 0);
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
