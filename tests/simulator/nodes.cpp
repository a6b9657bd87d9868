#include "nodes.hpp"

#include <numeric>

#include "troupe/tensor/creation.hpp"

namespace troupe::simulator {

using pipeline::Overloaded;

Nodes::Nodes(World& world, int count, std::function<void(DriverEvent)> to_driver)
    : stores(world, count + 1,
             [this](int machine, NodeId driver, DriverEvent event) {
               report(machine, driver, std::move(event));
             }),
      world_(&world),
      to_driver_(std::move(to_driver)),
      nodes_(count),
      stages_(count + 1) {
  for (int machine = 0; machine < count; ++machine) start(machine);
}

void Nodes::start(int machine) {
  if (world_->id(machine) != 0) return;
  nodes_[machine].is_leaving = false;
  world_->boot(machine, [this, machine](NodeId peer) { lose(machine, peer); });
}

void Nodes::kill(int machine, bool silently) {
  stages_[machine].clear();
  stores.clear(machine);
  world_->kill(machine, silently);
}

void Nodes::terminate(int machine) {
  if (world_->id(machine) == 0 || std::exchange(nodes_[machine].is_leaving, true)) return;
  world_->after(machine, world_->dice.spread(1e-3, 0.1), [this, machine] { leave(machine); });
}

void Nodes::leave(int machine) {
  const std::vector<NodeId> drivers = stores.drivers(machine);
  if (drivers.empty()) {
    kill(machine, false);
    return;
  }
  for (const NodeId driver : drivers) report(machine, driver, NodeLeaving{world_->id(machine)});
  world_->after(machine, 1, [this, machine] { leave(machine); });
}

void Nodes::report(int machine, NodeId driver, DriverEvent event) {
  world_->send(machine, driver, [this, event = std::move(event)] { to_driver_(event); });
}

void Nodes::report(const Stage& stage, DriverEvent event) {
  report(stage.machine, stage.job.driver.node, std::move(event));
}

void Nodes::lose(int machine, NodeId peer) {
  stores.lose(machine, peer);
  for (const auto& [name, stage] : std::map(stages_[machine])) {
    if (stage->job.driver.node == peer && !std::exchange(stage->is_orphan, true))
      go_on_alone(stage);
    if (stage->watched.erase(peer) == 0) continue;
    report(*stage, pipeline::PeerLost{stage->epoch, stage->index, peer, "it fell silent"});
  }
}

// -- The host ------------------------------------------------------------------------------------

bool Nodes::is_taken(int machine, NodeId driver) const {
  for (const auto& [name, stage] : stages_[machine]) {
    if (!stage->is_orphan) return stage->job.driver.node != driver;
  }
  return nodes_[machine].rivals > 0;
}

void Nodes::list_state(int machine, const pipeline::ListState& request) {
  if (std::ranges::any_of(stages_[machine],
                          [](const auto& named) { return named.second->is_orphan; })) {
    world_->after(machine, 0.1, [=, this] { list_state(machine, request); });
  } else {
    stores.list(machine, request);
  }
}

bool Nodes::receive_for_store(int machine, const ToNode& message) {
  if (const auto* list = std::get_if<pipeline::ListState>(&message)) {
    list_state(machine, *list);
  } else if (const auto* release = std::get_if<pipeline::ReleaseState>(&message)) {
    stores.release(machine, *release);
  } else if (const auto* retain = std::get_if<pipeline::RetainState>(&message)) {
    stores.retain(machine, *retain);
  } else if (const auto* send = std::get_if<pipeline::SendState>(&message)) {
    stores.send(machine, *send);
  } else if (const auto* request = std::get_if<pipeline::AdoptState>(&message)) {
    if (const StagePtr stage = find({world_->id(machine), request->stage})) adopt(*stage, *request);
  } else {
    return false;
  }
  return true;
}

void Nodes::receive(const Address& to, const ToNode& message) {
  const int machine = World::machine_of(to.node);
  if (receive_for_store(machine, message)) return;
  const auto refuses = [&](const Address& driver, uint64_t epoch, int stage) {
    if (!is_taken(machine, driver.node)) return false;
    report(machine, driver.node, pipeline::Failure{epoch, stage, "the node is busy", true, true});
    return true;
  };
  if (const auto* request = std::get_if<pipeline::Probe>(&message)) {
    probe(machine, *request);
  } else if (const auto* survey = std::get_if<pipeline::Survey>(&message)) {
    if (refuses(survey->driver, survey->epoch, survey->stage)) return;
    report(machine, survey->driver.node,
           pipeline::Surveyed{survey->epoch, survey->stage, 1e9, memory});
  } else if (const auto* start = std::get_if<pipeline::Start>(&message)) {
    if (!refuses(start->job.driver, start->job.epoch, start->stage)) open(machine, *start);
  } else if (const auto* stop = std::get_if<pipeline::Stop>(&message)) {
    const std::string name = pipeline::stage_name(stop->driver, stop->epoch, stop->stage);
    if (const StagePtr stage = find({to.node, name})) retire(stage, stop->keeps_state);
    world_->after(machine, world_->dice.spread(1e-4, pass_seconds), [=, this, stop = *stop] {
      report(machine, stop.driver.node, pipeline::Stopped{stop.epoch, stop.stage});
    });
  } else if (const StagePtr stage = find(to)) {
    receive(*stage, message);
    work(stage);
  }
}

void Nodes::probe(int machine, const pipeline::Probe& probe) {
  const auto reply = std::make_shared<pipeline::Probed>(
      pipeline::Probed{.id = probe.id, .busy = is_taken(machine, probe.driver.node)});
  const auto left = std::make_shared<size_t>(probe.targets.size() + 1);
  const auto count = [=, this, driver = probe.driver.node](NodeId reached) {
    if (reached != 0) reply->reached.push_back(reached);
    if (--*left == 0) report(machine, driver, *reply);
  };
  for (const Cluster::Worker& target : probe.targets) world_->dial(machine, target.place, count);
  count(0);
}

void Nodes::open(int machine, const pipeline::Start& start) {
  const pipeline::Job& job = start.job;
  const pipeline::Mesh& mesh = job.mesh;
  for (const auto& [name, other] : stages_[machine]) {
    if (other->job.epoch != job.epoch && !other->is_orphan)
      throw Violation("a node holds two deployments at once");
  }
  const auto stage = std::make_shared<Stage>(Stage{machine, start.stage, job, job.epoch});
  stages_[machine][job.stage_address(start.stage).name] = stage;
  for (int i = 0; i < std::ssize(job.inventory); ++i) {
    const pipeline::TensorInfo& info = job.inventory[i];
    if (job.stage_of(info.owner.layer) == start.stage) stage->parameters[i] = {info.given ? -1 : i};
  }
  for (const int replica : mesh.replicas_of(start.stage)) link(stage, replica);
  if (mesh.position_of(start.stage) > 0) link(stage, start.stage - 1);
  if (mesh.position_of(start.stage) + 1 < mesh.depth()) link(stage, start.stage + 1);
  stage->is_busy = false;
  stage->commands.emplace_back(pipeline::Sync{});
  work(stage);
}

void Nodes::link(const StagePtr& stage, int peer) {
  const Cluster::Worker& worker = stage->job.mesh.workers[peer];
  if (worker.place <= stage->machine) return;
  ++stage->dials;
  world_->dial(stage->machine, worker.place, [this, stage, node = worker.node](NodeId reached) {
    if (!find(stage->job.stage_address(stage->index))) return;
    if (reached == node) {
      stage->watched.insert(node);
      --stage->dials;
      work(stage);
      return;
    }
    report(*stage, pipeline::PeerLost{stage->job.epoch, stage->index, node, "it is out of reach"});
    report(*stage, pipeline::Failure{stage->job.epoch, stage->index, "starting", true});
  });
}

// -- The stages ----------------------------------------------------------------------------------

Nodes::StagePtr Nodes::find(const Address& address) {
  const auto& stages = stages_[World::machine_of(address.node)];
  const auto found = stages.find(address.name.substr(0, address.name.find("/partition")));
  return found == stages.end() ? nullptr : found->second;
}

void Nodes::tell(const Stage& from, int to, std::function<void(Stage&)> change) {
  const Address address = from.job.stage_address(to);
  world_->send(from.machine, address.node,
               [=, this, epoch = from.epoch, change = std::move(change)] {
                 const StagePtr stage = find(address);
                 if (!stage || stage->epoch != epoch) return;
                 change(*stage);
                 work(stage);
               });
}

void Nodes::receive(Stage& stage, const ToNode& message) {
  if (const auto* input = std::get_if<pipeline::Activations>(&message)) {
    if (input->wire != 0 || input->pass.epoch != stage.epoch) return;
    stage.tokens[input->pass.id].inputs[input->microbatch] = input->batch.tensor().item<int64_t>();
  } else if (const auto* reset = std::get_if<pipeline::Reset>(&message)) {
    stage.epoch = reset->epoch;
    stage.has_failed = stage.has_shared = stage.is_prepared = false;
    stage.tokens.clear();
    stage.shares.clear();
    if (reset->drop_gradients) stage.gradient = 0;
    std::erase_if(stage.commands, [](const ToNode& command) {
      return !std::holds_alternative<pipeline::Commit>(command) &&
             !std::holds_alternative<pipeline::Capture>(command) &&
             !std::holds_alternative<pipeline::Label>(command) &&
             !std::holds_alternative<pipeline::LendState>(command);
    });
    stage.commands.emplace_back(pipeline::Sync{});
  } else if (const auto* read = std::get_if<pipeline::ReadChunk>(&message)) {
    if (read->snapshot != stage.snapshot) return;
    const Tensor elements = full({1}, *stage.captured.at(read->item), DType::i64);
    report(stage, pipeline::Chunk{read->snapshot, read->number, elements});
  } else if (const auto* ask = std::get_if<pipeline::AskTime>(&message)) {
    report(stage, pipeline::Time{stage.epoch, stage.index, ask->asked, world_->now()});
  } else if (const auto* write = std::get_if<pipeline::WriteShard>(&message)) {
    write_shard(stage, *write);
  } else if (!std::holds_alternative<pipeline::Progress>(message)) {
    stage.commands.push_back(message);
  }
}

void Nodes::work(const StagePtr& pointer) {
  Stage& stage = *pointer;
  const auto perform = Overloaded{
      [&](const pipeline::Run& command) { return run(pointer, command.pass); },
      [](const pipeline::Forget&) { return true; },
      [&](const pipeline::Measure&) { return measure(stage); },
      [&](const pipeline::Capture& request) { return capture(stage, request.snapshot), true; },
      [&](const pipeline::Fetch& fetch) {
        const int64_t value = stage.parameters.at(fetch.tensor).value;
        return report(stage, pipeline::Fetched{stage.epoch, full({1}, value, DType::i64)}), true;
      },
      [&](const auto&) { return report(stage, pipeline::Done{stage.epoch, stage.index}), true; }};
  while (!stage.is_busy && !stage.has_failed && stage.dials == 0 && !stage.commands.empty() &&
         (change_state(stage, stage.commands.front()) ||
          std::visit(perform, stage.commands.front()))) {
    stage.commands.pop_front();
  }
}

bool Nodes::run(const StagePtr& stage, const pipeline::Pass& pass) {
  if (std::ssize(stage->tokens[pass.id].inputs) < pass.microbatches) return false;
  if (std::exchange(nodes_[stage->machine].will_throw, false)) {
    stage->has_failed = true;
    report(*stage, pipeline::Failure{stage->epoch, stage->index, "a layer threw"});
    return true;
  }
  Token token = std::move(stage->tokens.extract(pass.id).mapped());
  for (const auto& [index, parameter] : stage->parameters) {
    if (stage->job.inventory[index].trained && parameter.updates != pass.step) {
      throw Violation("stage {} begins step {} after {} updates", stage->index, pass.step + 1,
                      parameter.updates);
    }
    token.hash = mix(token.hash, parameter.value);
  }
  for (const auto& [microbatch, input] : token.inputs)
    stage->gradient += pass.training && pass.with_loss ? input : 0;

  stage->is_busy = true;
  const pipeline::Mesh& mesh = stage->job.mesh;
  const double share = static_cast<double>(stage->parameters.size()) /
                       static_cast<double>(stage->job.inventory.size());
  const double usual = pass_seconds * share * nodes_[stage->machine].slowness;
  const double seconds = usual * world_->dice.spread(0.5, 2);
  stage->profile.busy += usual;
  world_->after(stage->machine, seconds, [this, stage, pass, token, &mesh] {
    if (!find(stage->job.stage_address(stage->index))) return;
    stage->is_busy = false;
    if (mesh.position_of(stage->index) + 1 < mesh.depth()) {
      if (pass.epoch == stage->epoch) {
        tell(*stage, stage->index + 1,
             [pass, token](Stage& next) { next.tokens[pass.id] = token; });
      }
    } else {
      for (const auto& [microbatch, input] : token.inputs) {
        const Batch loss{full({}, loss_of(token.hash, input), DType::f64), ones({}, DType::f64)};
        report(*stage, pipeline::Activations{pass, microbatch, 0, loss});
      }
    }
    work(stage);
  });
  return true;
}

bool Nodes::measure(Stage& stage) {
  if (!std::exchange(stage.has_shared, true)) {
    for (const int replica : stage.job.mesh.replicas_of(stage.index)) {
      if (replica == stage.index) continue;
      tell(stage, replica,
           [share = stage.gradient](Stage& other) { other.shares.push_back(share); });
    }
  }
  if (std::ssize(stage.shares) + 1 < stage.job.mesh.replicas) return false;
  stage.gradient = std::reduce(stage.shares.begin(), stage.shares.end(), stage.gradient);
  stage.shares.clear();
  stage.has_shared = false;
  stage.is_prepared = true;
  stage.profile.end = world_->now();
  report(stage, pipeline::Measured{stage.epoch, stage.index, {}, stage.profile});
  stage.profile = {.begin = world_->now()};
  return true;
}

}  // namespace troupe::simulator
