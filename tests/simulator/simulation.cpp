#include "simulation.hpp"

#include <chrono>
#include <csignal>

#include "protocol/exit_reason.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::simulator {
namespace {

using pipeline::Call;
using pipeline::RunBatch;

constexpr pipeline::RateCurve rates{0.1, 0.01, 2, 50};
constexpr int64_t loaded_value = 77;

int layers_for(const Setup& setup) {
  return std::max(setup.nodes / setup.replicas, 1) * setup.layers_per_node + 1;
}

Call load_of(const std::shared_ptr<Weights>& weights) {
  pipeline::LoadState load{.weights = weights};
  load.items.reserve(weights->size());
  for (const auto& [name, tensor] : *weights)
    load.items.push_back({name, "", tensor.dtype, tensor.shape});
  return {load};
}

}  // namespace

Simulation::Simulation(uint64_t seed, const Setup& setup)
    : setup(setup),
      world(seed, setup.nodes + 1),
      nodes(world, setup.nodes, [this](DriverEvent event) { feed(std::move(event)); }),
      spec_(&spec_of(layers_for(setup), microbatches_, setup.has_source)) {
  world.latency = setup.latency;
  nodes.pass_seconds = setup.pass_seconds;
  if (setup.needed > 1) nodes.memory = (layers_for(setup) + setup.needed - 1) / setup.needed << 20;
  for (int machine = 0; machine < setup.nodes; ++machine) {
    if (machine < setup.nodes - setup.unlisted) listed_.insert(machine);
    nodes[machine].sees_folder = setup.is_local || machine < setup.sharers;
  }
  dependable = listed_;
  train_reference();
}

void Simulation::run() {
  constexpr double longest = 6 * 3600;
  start_driver(true);
  for (int actions = 0; !is_done_; ++actions) {
    if (!world.run_next() || world.now() > longest || actions > 20'000'000) {
      throw Violation("the job hangs after step {}, in state {}", steps_,
                      driver_ ? static_cast<int>(driver_->state()) : -1);
    }
  }
  on_event = nullptr;
  for (const double end = world.now() + 1800; world.now() < end && world.run_next();) {
  }
  for (int machine = 0; machine < setup.nodes; ++machine) {
    if (nodes.stages_on(machine) > 0) throw Violation("node {} keeps a stage", machine);
    if (nodes.stores.tensors_on(machine) > 0) throw Violation("node {} keeps state", machine);
  }
}

std::string Simulation::story() const {
  std::string text;
  for (const auto& [time, event] : log.events)
    text += fmt::format("\n{:9.3f} s  {}", time, event.text);
  return text;
}

// -- The driver's process ------------------------------------------------------------------------

void Simulation::start_driver(bool on_all_nodes) {
  world.boot(driver_machine(), [this](NodeId peer) {
    nodes.stores.lose(driver_machine(), peer);
    if (watched_.erase(peer) > 0) feed(NodeLost{peer, "its link ended"});
  });
  ++log.starts;
  const auto places = std::make_shared<std::vector<Cluster::Worker>>();
  const auto left = std::make_shared<int>(setup.nodes);
  for (int machine = 0; machine < setup.nodes; ++machine) {
    places->push_back({.address = {fmt::format("machine{}", machine)},
                       .name = fmt::format("node {}", machine),
                       .is_local = setup.is_local,
                       .place = machine});
    if (setup.is_local) nodes.start(machine);
    world.dial(driver_machine(), machine, [=, this](NodeId reached) {
      if (on_all_nodes || dependable.contains(machine)) (*places)[machine].node = reached;
      if (--*left == 0) launch(*places);
    });
  }
}

void Simulation::launch(const std::vector<Cluster::Worker>& places) {
  const Disk::Checkpoint* resumed = setup.has_folder ? disk.newest_whole() : nullptr;
  const int64_t steps = resumed != nullptr ? resumed->steps : 0;
  furthest_ = std::max(furthest_, std::exchange(steps_, steps));
  places_ = places;
  pipeline::DriverSettings settings{
      .self = {world.id(driver_machine()), fmt::format("pipe/{}", log.starts)},
      .places = {places.begin(), places.end() - setup.unlisted},
      .replicas = setup.replicas,
      .patience = World::patience,
      .recovery = setup.recovery,
      .folder = setup.has_folder ? "run" : "",
      .checkpoint_every = setup.checkpoint_every,
      .steps = steps,
      .resumes = resumed != nullptr,
      .source = source_};
  name_state(settings, resumed);
  for (const Cluster::Worker& worker : settings.places) {
    if (worker.node == 0 || !world.is_linked(driver_machine(), worker.node)) continue;
    if (!listed_.contains(worker.place)) continue;
    settings.in_service.push_back(worker);
    watched_.insert(worker.node);
  }
  driver_.emplace(*spec_, settings, world.now());
  has_met_failure_ = false;
  post_list();
  if (setup.loop == Setup::Loop::fit) feed(pipeline::LoaderChanged{Facts()});
  calls_ = {Call{pipeline::AwaitStages{}}};
  call_next();
}

void Simulation::name_state(pipeline::DriverSettings& settings, const Disk::Checkpoint* resumed) {
  if (resumed != nullptr) {
    for (const pipeline::StateItem& item : resumed->sourced) settings.sourced.insert(item.name);
  } else {
    for (const auto& [name, tensor] : *source_) settings.sourced.insert(name);
  }
  for (int tensor = 0; const pipeline::TensorInfo& info : spec_->job.inventory) {
    const bool is_given = settings.sourced.contains(info.owner.name);
    settings.source_origins.push_back(is_given ? 1000 + tensor : pipeline::Version::from_seed);
    if (is_given && !setup.is_local)
      settings.cacheable.push_back({settings.source_origins.back(), tensor});
    ++tensor;
  }
  settings.may_attach = setup.has_folder && !setup.is_local && log.starts > 1;
  settings.run = setup.has_folder ? 1 : log.starts;
}

void Simulation::set_listed(int machine, bool is_listed) {
  if (is_listed) {
    listed_.insert(machine);
  } else {
    listed_.erase(machine);
  }
  if (driver_) world.after(driver_machine(), 0, [this] { post_list(); });
}

void Simulation::post_list() {
  pipeline::NodesListed list;
  for (const int machine : listed_) list.places.push_back(places_[machine]);
  feed(std::move(list));
}

void Simulation::kill_driver(bool silently) {
  if (world.id(driver_machine()) == 0) return;
  driver_.reset();
  nodes.stores.clear(driver_machine());
  world.kill(driver_machine(), silently);
  for (int machine = 0; setup.is_local && machine < setup.nodes; ++machine)
    nodes.kill(machine, false);
  watched_.clear();
  disk_queue_.clear();
  disk.draft = disk.open = std::nullopt;
  is_in_call_ = is_signalled_ = false;
  const bool on_all_nodes = std::exchange(has_started_, false) && setup.recovery.attempts > 0;
  if (!is_done_) world.after(world.dice.spread(0.1, 30), [=, this] { start_driver(on_all_nodes); });
}

void Simulation::signal_driver() {
  if (!has_started_ || !setup.has_folder || std::exchange(is_signalled_, true)) return;
  if (is_in_call_ && !last_call_.close) post(0, pipeline::Signalled{SIGTERM});
}

void Simulation::post(double seconds, DriverEvent event) {
  world.after(driver_machine(), seconds, [this, event = std::move(event)] { feed(event); });
}

void Simulation::count_traffic(const auto& variant) {
  if (!setup.counts_traffic) return;
  std::visit(
      [this]<class T>(const T& message) {
        if constexpr (Message<T>) {
          const Parcel parcel = encode(message);
          ++log.messages;
          log.bytes += std::ssize(parcel.body) + std::ssize(T::message_name);
          for (const Tensor& tensor : parcel.tensors) log.bytes += tensor.bytes();
        }
      },
      variant);
}

void Simulation::feed(DriverEvent event) {
  if (!driver_) return;
  log.digest = mix(mix(log.digest, std::bit_cast<int64_t>(world.now())),
                   static_cast<int64_t>(event.index()));
  count_traffic(event);
  const auto start = std::chrono::steady_clock::now();
  std::vector<pipeline::DriverCommand> commands = driver_->handle(world.now(), std::move(event));
  log.driver_seconds +=
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  for (pipeline::DriverCommand& command : commands) {
    log.digest = mix(log.digest, static_cast<int64_t>(command.index()));
    perform(command);
  }
  if (on_event) on_event(driver_->state());
}

void Simulation::perform(pipeline::DriverCommand& command) {
  std::visit(
      pipeline::Overloaded{[this](pipeline::SendMessage& send) {
                             const NodeId to = send.to.node;
                             count_traffic(send.message);
                             world.send(driver_machine(), to, [this, send = std::move(send)] {
                               nodes.receive(send.to, send.message);
                             });
                           },
                           [this](const pipeline::Connect& wanted) { connect(wanted.lost); },
                           [this](const pipeline::Wake& wake) {
                             post(wake.time - world.now() + 1e-6, pipeline::Tick{});
                           },
                           [this](pipeline::DiskCommand& wanted) {
                             disk_queue_.push_back(std::move(wanted));
                             if (disk_queue_.size() == 1) serve_disk();
                           },
                           [this](pipeline::Notice& notice) {
                             world.after(driver_machine(), 0,
                                         [this, notice = std::move(notice)] { serve(notice); });
                           }},
      command);
}

void Simulation::connect(const Cluster::Worker& lost) {
  if (lost.is_local) {
    world.after(driver_machine(), 0, [this, machine = lost.place] {
      nodes.kill(machine, false);
      nodes.start(machine);
    });
  }
  world.dial(driver_machine(), lost.place, [this, worker = lost](NodeId reached) mutable {
    watched_.insert(worker.node = reached);
    feed(pipeline::Connected{worker.place, reached != 0 ? std::optional(worker) : std::nullopt,
                             worker.name + " does not answer"});
  });
}

void Simulation::serve_disk() {
  world.after(driver_machine(), disk_seconds * world.dice.spread(0.3, 3), [this] {
    const bool publishes = std::holds_alternative<pipeline::PublishDraft>(disk_queue_.front());
    log.checkpoints_opened +=
        std::holds_alternative<pipeline::OpenCheckpoint>(disk_queue_.front()) ? 1 : 0;
    log.chunks += std::holds_alternative<pipeline::AppendToDraft>(disk_queue_.front()) ? 1 : 0;
    post(0, disk.perform(disk_queue_.front()));
    disk_queue_.pop_front();
    if (publishes) check_disk();
    if (!disk_queue_.empty()) serve_disk();
  });
}

void Simulation::damage_checkpoint() {
  if (!setup.has_folder || disk.checkpoints.size() < 2 || std::exchange(was_damaged_, true)) return;
  disk.checkpoints.rbegin()->second.is_damaged = true;
}

// -- The user's program --------------------------------------------------------------------------

Example Simulation::batch_of(int64_t step, int part) const {
  const Tensor rows = empty({microbatches_}, DType::i64);
  for (int row = 0; row < microbatches_; ++row)
    rows.data<int64_t>()[row] = mix(step * 2 + part, row) % 1000;
  return {rows};
}

void Simulation::plan_step() {
  if (steps_ == setup.steps) {
    if (setup.has_folder) calls_.push_back({.checkpoint = true});
    for (const int tensor : {0, static_cast<int>(states_[0].size()) - 2}) {
      calls_.push_back({pipeline::FetchTensor{tensor}});
    }
    calls_.push_back({.close = true});
    return;
  }
  if (steps_ == setup.load_at) calls_.push_back(load_of(own_weights_));
  if (world.dice.one_in(8))
    calls_.push_back({RunBatch{{.with_loss = true}, batch_of(steps_).input}});
  if (setup.loop == Setup::Loop::accumulate && world.dice.one_in(4)) {
    const pipeline::Pass kind{.training = true, .for_backward = true};
    calls_.push_back({RunBatch{.kind = kind, .input = batch_of(0).input, .ticket = ++tickets_}});
  }
  RunBatch last = RunBatch::train_step(batch_of(steps_), rates(steps_ + 1));
  if (setup.loop == Setup::Loop::fit) last.fit = {steps_ + 1, rates};
  if (setup.loop == Setup::Loop::accumulate) {
    RunBatch first = RunBatch::train_step(batch_of(steps_, 1), {});
    first.kind.ends_step = false;
    calls_.push_back({first});
  }
  if (setup.has_folder && setup.checkpoint_every > 0 && world.dice.one_in(12)) {
    calls_.push_back({.checkpoint = true});
  }
  last.kind.ends_step = setup.loop != Setup::Loop::accumulate;
  calls_.push_back({last});
  if (!last.kind.ends_step) calls_.push_back({pipeline::TakeStep{last.lr}});
}

void Simulation::call_next() {
  if (calls_.empty()) plan_step();
  if (is_signalled_ && !calls_.front().close)
    calls_ = {Call{.checkpoint = true, .signal = SIGTERM}};
  last_call_ = std::move(calls_.front());
  calls_.pop_front();
  is_in_call_ = true;
  feed(last_call_);
}

void Simulation::serve(const pipeline::Notice& notice) {
  std::visit(
      pipeline::Overloaded{[this](const pipeline::Reply& reply) { take(reply); },
                           [this](const pipeline::Deployed& deployed) {
                             std::vector<int>& machines = log.layouts.emplace_back();
                             for (const Cluster::Worker& worker : deployed.mesh.workers)
                               machines.push_back(worker.place);
                           },
                           [](const pipeline::InService&) {},
                           [this](const PipeEvent& event) {
                             log.events.emplace_back(world.now(), event);
                             has_met_failure_ |= event.kind == PipeEvent::Kind::loss;
                             if (event.kind != PipeEvent::Kind::checkpoint) return;
                             promised_ = event.step;
                             check_disk();
                           },
                           [this](const StepResult& replayed) {
                             ++log.replayed_steps;
                             check(replayed);
                           },
                           [this](const pipeline::ReadBatch& read) {
                             post(world.dice.spread(1e-4, 1),
                                  pipeline::ReadDone{.id = read.id, .batch = batch_of(read.step)});
                           },
                           [this](const pipeline::ReadWeight& read) {
                             ++log.weights_read;
                             const Tensor value = read.weights->at(read.name).read();
                             post(world.dice.spread(1e-4, 1),
                                  pipeline::ReadDone{.id = read.id, .tensor = value});
                           }},
      notice);
}

void Simulation::take(const pipeline::Reply& reply) {
  const pipeline::Outcome& outcome = reply.outcome;
  if (!std::exchange(is_in_call_, false)) throw Violation("a call has two replies");
  if (last_call_.close) {
    is_done_ = true;
    world.after(driver_machine(), 1, [this] { kill_driver(false); });
    return;
  }
  if (outcome.error) {
    take(outcome.error);
    return;
  }
  if (!std::exchange(has_started_, true)) take_first(reply);
  const pipeline::Operation operation = last_call_.operation.value_or(pipeline::AwaitStages{});
  if (effect_of(operation) == pipeline::Effect::step) {
    if (outcome.step.step != ++steps_)
      throw Violation("step {} ends as step {}", steps_, outcome.step.step);
    check(outcome.step);
    check_stores();
    if (on_step) world.after(0, [this, step = steps_] { on_step(step); });
  }
  if (reply.steps != steps_) throw Violation("the pipe is at step {}, not {}", reply.steps, steps_);
  if (last_call_.checkpoint && promised_ < steps_ && !disk.checkpoints.contains(steps_)) {
    throw Violation("checkpoint() has returned without one of step {}", steps_);
  }
  if (const auto* run = std::get_if<RunBatch>(&operation); run != nullptr && run->ticket != 0) {
    post(world.dice.spread(1e-3, 30), pipeline::DropForward{run->ticket});
  }
  if (last_call_.checkpoint && steps_ == setup.steps) feed(pipeline::LoaderChanged{});
  const auto* fetch = std::get_if<pipeline::FetchTensor>(&operation);
  if (fetch != nullptr &&
      outcome.tensors.at(0).item<int64_t>() != states_.back()[fetch->tensor].value) {
    throw Violation("tensor {} differs from the undisturbed run's", fetch->tensor);
  }
  world.after(driver_machine(), world.dice.spread(1e-5, setup.pass_seconds),
              [this] { call_next(); });
}

void Simulation::take_first(const pipeline::Reply& reply) {
  if (reply.steps > steps_) {
    ++log.attachments;
    attached_at_ = reply.steps;
    steps_ = reply.steps;
    calls_.push_back({.checkpoint = true});
  }
  if (steps_ > furthest_ + 1)
    throw Violation("the run resumes at step {}, which it never took", steps_);
  log.lost_steps +=
      static_cast<int>(std::max<int64_t>(std::exchange(furthest_, steps_) - steps_, 0));
}

void Simulation::take(const std::exception_ptr& error) {
  const std::string& text = log.errors.emplace_back(pipeline::error_text(error));
  const auto says = [&](const char* words) { return text.find(words) != std::string::npos; };
  if (says("a layer threw") && !says("cannot go on")) {  // The step's gradients are gone.
    calls_.clear();
    call_next();
    return;
  }
  const bool is_interrupted = is_signalled_ && says("stopped by signal");
  if (is_interrupted && !has_met_failure_ && !was_damaged_ && promised_ < steps_ &&
      !disk.checkpoints.contains(steps_)) {
    throw Violation("a signal has lost step {}", steps_);
  }
  // A first start is not recovered, and neither is a layer that throws in a replay. State that was
  // found on the nodes is on no disk until its checkpoint is written.
  const bool may_lack_base = was_damaged_ || promised_ < attached_at_;
  const bool is_unrecoverable = !has_started_ || setup.recovery.attempts == 0;
  const bool is_excused =
      is_interrupted ||
      (is_unrecoverable && (says("is lost") || says("busy") || says("cannot get"))) ||
      says("No space left") || says("a layer threw") ||
      (may_lack_base && says("cannot be replayed")) || (was_damaged_ && says("checksum"));
  if (!is_excused) throw Violation("the job has stopped: {}", text);
  kill_driver(false);
}

// -- The undisturbed run -------------------------------------------------------------------------

void Simulation::train_reference() {
  const pipeline::Inventory& inventory = spec_->job.inventory;
  Parameters state(inventory.size());
  for (int i = 0; i < std::ssize(state); ++i) {
    state[i].value = i;
    if (inventory[i].given)
      (*source_)[inventory[i].owner.name] = LazyTensor::of(full({1}, i, DType::i64));
  }
  for (const size_t tensor : {size_t{1}, state.size() - 2}) {
    (*own_weights_)[inventory[tensor].owner.name] =
        LazyTensor::of(full({1}, loaded_value, DType::i64));
  }
  for (int64_t step = 0; step <= setup.steps; ++step) {
    states_.push_back(state);
    if (step == setup.load_at) state[1].value = state[state.size() - 2].value = loaded_value;
    loaded_states_.push_back(state);

    int64_t hash = 0;
    for (const Parameter& parameter : state) hash = mix(hash, parameter.value);
    const int parts = setup.loop == Setup::Loop::accumulate ? 2 : 1;
    int64_t gradient = 0;
    double loss = 0;
    for (int part = 0; part < parts; ++part) {
      for (const int64_t input : batch_of(step, part).input.tensor().to_vector<int64_t>()) {
        gradient += input;
        loss += loss_of(hash, input);
      }
    }
    losses_.push_back(loss / (parts * microbatches_));
    for (size_t i = 0; i < state.size(); ++i) {
      if (inventory[i].trained) state[i].update(gradient, rates(step + 1));
    }
  }
}

void Simulation::check(const StepResult& result) const {
  if (result.loss == losses_.at(result.step - 1)) return;
  throw Violation("step {} has another loss than in the undisturbed run", result.step);
}

// Two backups may be kept at once, and late transfers of a third.
void Simulation::check_stores() const {
  for (int machine = 0; setup.nodes <= 64 && machine <= setup.nodes; ++machine) {
    if (nodes.stores.tensors_on(machine) <= 4 * spec_->job.inventory.size()) continue;
    throw Violation("machine {} keeps {} tensors", machine, nodes.stores.tensors_on(machine));
  }
}

// Damage is the only excuse for a promised checkpoint's absence, and then an older one must be
// whole.
void Simulation::check_disk() {
  const Disk::Checkpoint* newest = disk.newest_whole();
  if (promised_ >= 0 && (newest == nullptr || (newest->steps < promised_ && !was_damaged_))) {
    throw Violation("the checkpoint of step {} is lost", promised_);
  }
  for (const auto& [steps, checkpoint] : disk.checkpoints) {
    Parameters held(states_[0].size());
    for (size_t i = 0; const pipeline::StateItem& item : checkpoint.items) {
      Parameter& parameter = held[spec_->positions.at(item.name)];
      (item.slot.empty() ? parameter.value : parameter.moment) = checkpoint.values.at(i++);
      if (item.slot.empty()) parameter.updates = item.updates;
      const bool is_replaced = setup.load_at >= 0 && own_weights_->contains(item.name);
      if (source_->contains(item.name) && !is_replaced) {
        throw Violation("the checkpoint of step {} holds the frozen '{}'", steps, item.name);
      }
    }
    for (const pipeline::StateItem& item : checkpoint.sourced) {
      held[spec_->positions.at(item.name)].value = source_->at(item.name).read().item<int64_t>();
    }
    if (held == states_.at(steps) || held == loaded_states_[steps]) continue;
    throw Violation("the checkpoint of step {} does not hold that step's state", steps);
  }
}

}  // namespace troupe::simulator
