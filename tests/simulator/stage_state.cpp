// What a simulated stage does with its parameters, apart from computing on them.

#include "nodes.hpp"

namespace troupe::simulator {
namespace {

void set_slot(Parameter& parameter, const std::string& slot, int64_t value,
              std::optional<int64_t> updates) {
  (slot.empty() ? parameter.value : parameter.moment) = value;
  if (slot.empty() && updates) parameter.updates = *updates;
}

}  // namespace

// As on a real stage, nothing is copied: a chunk has whatever the parameter holds when it is read.
void Nodes::capture(Stage& stage, uint64_t snapshot) {
  pipeline::Captured listing{stage.snapshot = snapshot, stage.index};
  stage.captured.clear();
  for (const auto& [index, parameter] : stage.parameters) {
    const pipeline::TensorInfo& info = stage.job.inventory[index];
    listing.items.push_back({info.owner.name, "", DType::i64, {1}, parameter.updates});
    stage.captured.push_back(&parameter.value);
    if (!info.trained) continue;
    listing.items.push_back({info.owner.name, "moment", DType::i64, {1}});
    stage.captured.push_back(&parameter.moment);
  }
  report(stage, std::move(listing));
  if (on_capture) on_capture(stage.machine);
}

void Nodes::write_shard(const Stage& stage, const pipeline::WriteShard& request) {
  using Result = pipeline::ShardWritten::Result;
  pipeline::ShardWritten reply{request.snapshot, stage.index};
  if (!nodes_[stage.machine].sees_folder) {
    report(stage, reply);
    return;
  }
  const Address address = stage.job.stage_address(stage.index);
  world_->after(stage.machine, world_->dice.spread(1e-4, 2), [=, this]() mutable {
    const StagePtr writer = find(address);
    if (!writer || writer->snapshot != request.snapshot) return;
    reply.result = Result::read;
    report(*writer, reply);
    for (const size_t item : request.items) {
      reply.checksums.push_back(std::to_string(*writer->captured.at(item)));
    }
    reply.result = Result::synced;
    world_->after(writer->machine, world_->dice.spread(1e-4, 1),
                  [=, this] { report(*writer, reply); });
  });
}

bool Nodes::change_state(Stage& stage, const ToNode& command) {
  if (const auto* update = std::get_if<pipeline::Commit>(&command)) {
    commit(stage, *update);
  } else if (const auto* assign = std::get_if<pipeline::Assign>(&command)) {
    set_slot(stage.parameters.at(assign->tensor), assign->slot, assign->value.item<int64_t>(),
             assign->updates);
    stage.assigned.insert(assign->tensor);
  } else if (const auto* label = std::get_if<pipeline::Label>(&command)) {
    stage.version = label->version;
    stage.assigned.clear();
  } else if (const auto* lend = std::get_if<pipeline::LendState>(&command)) {
    Stores::Tensors tensors;
    for (const StateKey& key : lend->keys) tensors[key] = stage.parameters.at(key.tensor);
    stores.add(stage.machine, stage.job.run, tensors, stage.version);
    if (lend->send) stores.send(stage.machine, *lend->send);
  } else if (const auto* files = std::get_if<pipeline::ReadFiles>(&command)) {
    pipeline::Filled reply{stage.epoch, stage.index};
    for (const auto& [tensor, item, span] : files->entries) {
      if (nodes_[stage.machine].sees_folder) {
        set_slot(stage.parameters.at(tensor), item.slot, std::stoll(span.checksum), item.updates);
      } else {
        reply.missing.push_back(tensor);
      }
    }
    report(stage, reply);
  } else {
    return false;
  }
  return true;
}

void Nodes::commit(Stage& stage, const pipeline::Commit& commit) {
  if (!stage.version || commit.from != stage.version->id) return;
  if (!std::exchange(stage.is_prepared, false)) {
    throw Violation("stage {} commits a step that it has not computed", stage.index);
  }
  for (auto& [index, parameter] : stage.parameters) {
    if (stage.job.inventory[index].trained) parameter.update(stage.gradient, commit.rates.back());
  }
  stage.gradient = 0;
  stage.version->take_step(commit.to, stage.job.inventory);
  stage.last_commit = commit;
}

void Nodes::adopt(Stage& stage, const pipeline::AdoptState& request) {
  const Stores::Tensors found = stores.find(stage.machine, request.run, request.keys);
  pipeline::Filled reply{stage.epoch, stage.index};
  for (const StateKey& key : request.keys) {
    if (found.contains(key)) {
      stage.parameters.at(key.tensor) = found.at(key);
    } else {
      reply.missing.push_back(key.tensor);
    }
  }
  report(stage, reply);
}

void Nodes::go_on_alone(const StagePtr& stage) {
  for (int other = 0; stage->last_commit && other < stage->job.mesh.stages(); ++other) {
    const Address address = stage->job.stage_address(other);
    if (other == stage->index) continue;
    world_->send(stage->machine, address.node, [=, this, last = *stage->last_commit] {
      const StagePtr peer = find(address);
      if (!peer || !peer->version || peer->version->id != last.from) return;
      commit(*peer, last);
      if (peer->is_orphan) go_on_alone(peer);
    });
  }
  if (stage->is_prepared) {
    world_->after(stage->machine, 3, [=, this] { retire(stage, true); });
  } else {
    retire(stage, true);
  }
}

void Nodes::retire(const StagePtr& stage, bool keeps_state) {
  const std::string name = stage->job.stage_address(stage->index).name;
  if (stages_[stage->machine].erase(name) == 0 || !keeps_state) return;
  for (const ToNode& command : std::exchange(stage->commands, {})) {
    if (!std::holds_alternative<pipeline::Commit>(command)) continue;
    change_state(*stage, command);
  }
  if (!stage->version) return;
  Stores::Tensors tensors;
  for (const auto& [index, parameter] : stage->parameters) {
    const StateKey key = stage->version->key(index);
    if (key.origin == pipeline::Version::from_seed || stage->assigned.contains(index)) continue;
    tensors[key] = parameter;
  }
  stores.add(stage->machine, stage->job.run, tensors, stage->version);
}

}  // namespace troupe::simulator
