#include "deployment/restoration.hpp"

#include <algorithm>
#include <array>

#include <fmt/ranges.h>

namespace troupe::pipeline {

std::vector<int> holders_in(const Job& job, int tensor) {
  const std::vector<int> positions = job.stages_of(job.inventory[tensor]);
  std::vector<int> stages;
  for (int replica = 0; replica < job.mesh.replicas; ++replica) {
    for (const int position : positions) stages.push_back(job.mesh.stage_at(replica, position));
  }
  return stages;
}

Restoration::Restoration(Outbox& out, const Job& job, const DriverSettings& settings,
                         RestorePoint point)
    : out_(&out),
      job_(&job),
      settings_(&settings),
      point_(std::move(point)),
      cacheable_(settings.cacheable.begin(), settings.cacheable.end()) {
  std::map<std::string_view, int> tensors;
  for (int tensor = 0; const TensorInfo& info : job.inventory) {
    if (info.given) unfilled_[tensor] = holders_in(job, tensor);
    tensors[info.owner.name] = tensor++;
  }
  for (size_t i = 0; const StateItem& item : point_.items) {
    in_checkpoint_[tensors.at(item.name)].push_back(i++);
  }
  go_on();
}

void Restoration::go_on() {
  if (is_done_ || loss_ || (upload_ && !upload_->is_done())) return;
  if (error()) {
    is_done_ = true;
    return;
  }
  if (!adopting_.empty() || !reading_.empty() || !sending_.empty() || !lending_.empty()) return;
  if (upload_) bytes_[Source::driver] += std::exchange(upload_, {})->bytes();
  for (const auto& [tensor, stage] : std::exchange(uploading_, {})) mark_loaded(tensor, stage);

  for (auto& [stage, keys] : std::exchange(to_lend_, {})) {
    for (const StateKey& key : keys) point_.nodes.add(key, {node_of(stage)});
    out_->send(job_->stage_address(stage), LendState{std::move(keys)});
    out_->send(job_->stage_address(stage), Sync{});
    lending_.insert(stage);
  }
  if (!lending_.empty()) return;

  std::erase_if(unfilled_, [](const auto& tensor) { return tensor.second.empty(); });
  is_done_ = unfilled_.empty();
  Round round;
  for (const auto& [tensor, stages] : unfilled_) plan(tensor, round);
  if (!loss_) begin(std::move(round));
}

// A node sends a tensor to a few others in a round, so the replicas get it along a tree.
void Restoration::plan(int tensor, Round& round) {
  constexpr size_t fan_out = 3;
  const StateKey key = point_.version.key(tensor);
  const std::vector<StateMap::Holder>& holders = point_.nodes.holders(key);
  std::set<NodeId> receivers;
  bool is_loading = false;
  for (const int stage : unfilled_.at(tensor)) {
    const NodeId node = node_of(stage);
    if (point_.nodes.find(key, node)) {
      round.adoptions[stage].push_back(tensor);
      continue;
    }
    std::vector<NodeId> senders;
    for (const StateMap::Holder& holder : holders) {
      if (!cuts_.contains({holder.node, node})) senders.push_back(holder.node);
    }
    if (senders.empty()) {
      if (!std::exchange(is_loading, true)) plan_loading(tensor, stage, round);
    } else if (receivers.size() < fan_out * senders.size() && receivers.insert(node).second) {
      const NodeId sender = senders[(tensor + receivers.size()) % senders.size()];
      round.transfers[{sender, stage}].push_back(key);
    }
  }
}

void Restoration::plan_loading(int tensor, int stage, Round& round) {
  const std::string& name = job_->inventory[tensor].owner.name;
  const auto items = in_checkpoint_.find(tensor);
  if (items != in_checkpoint_.end() && !point_.spans.empty() && !without_folder_.contains(stage)) {
    round.file_reads[stage].push_back(tensor);
  } else if (items != in_checkpoint_.end()) {
    for (const size_t i : items->second)
      round.uploads.push_back({point_.items[i], tensor, {stage}, i});
  } else if (settings_->can_remake(point_.version.key(tensor))) {
    const LazyTensor& weight = settings_->source->at(name);
    round.uploads.push_back({{name, "", weight.dtype, weight.shape}, tensor, {stage}});
  } else {
    loss_ = last_failure_;
    loss_->cause =
        fmt::format("{}, cannot get '{}' from the node that had it{}{}", job_->mesh.describe(stage),
                    name, loss_->cause.empty() ? "" : ": ", loss_->cause);
  }
}

void Restoration::begin(Round round) {
  // `Filled` does not say what it answers, so a stage that adopts reads its files in a later round.
  adopting_ = std::move(round.adoptions);
  reading_ = std::move(round.file_reads);
  std::erase_if(reading_, [this](const auto& read) { return adopting_.contains(read.first); });
  for (const auto& [stage, tensors] : adopting_) {
    AdoptState request{job_->run, job_->stage_address(stage).name};
    for (const int tensor : tensors) request.keys.push_back(point_.version.key(tensor));
    out_->send({node_of(stage), keeper_name}, std::move(request));
  }
  for (const auto& [stage, tensors] : reading_) {
    ReadFiles request;
    for (const int tensor : tensors) {
      for (const size_t i : in_checkpoint_.at(tensor)) {
        request.entries.push_back({tensor, point_.items[i], point_.spans[i]});
      }
    }
    out_->send(job_->stage_address(stage), std::move(request));
  }
  for (auto& [ends, keys] : round.transfers) {
    const auto& [sender, stage] = ends;
    const SendState request{out_->self, job_->run, out_->new_id(), job_->mesh.workers[stage],
                            std::move(keys)};
    out_->send({sender, keeper_name}, request);
    sending_[request.id] = {sender, request};
  }
  for (const Upload::Item& item : round.uploads) {
    if (item.item.slot.empty()) uploading_.emplace_back(item.tensor, item.stages.front());
  }
  if (!round.uploads.empty()) {
    upload_.emplace(*out_, *job_, std::move(round.uploads), settings_->source);
  }
}

void Restoration::mark_loaded(int tensor, int stage) {
  const StateKey key = point_.version.key(tensor);
  std::vector<int>& others = unfilled_.at(tensor);
  std::erase(others, stage);
  if (!others.empty() || cacheable_.contains(key)) to_lend_[stage].push_back(key);
}

void Restoration::receive(const Filled& reply) {
  const std::set<int> missing(reply.missing.begin(), reply.missing.end());
  const NodeId node = node_of(reply.stage);
  if (const auto read = reading_.extract(reply.stage)) {
    if (!missing.empty()) without_folder_.insert(reply.stage);
    for (const int tensor : read.mapped()) {
      if (missing.contains(tensor)) continue;
      mark_loaded(tensor, reply.stage);
      for (const size_t i : in_checkpoint_.at(tensor)) {
        bytes_[Source::checkpoint] += point_.items[i].bytes();
      }
    }
  } else if (const auto adopted = adopting_.extract(reply.stage)) {
    for (const int tensor : adopted.mapped()) {
      const StateKey key = point_.version.key(tensor);
      const std::optional<StateMap::Holder> own = point_.nodes.find(key, node);
      if (missing.contains(tensor)) {
        point_.nodes.remove(key, node);
        continue;
      }
      std::erase(unfilled_.at(tensor), reply.stage);
      if (!own || transferred_.contains({key, node})) continue;
      bytes_[own->is_cached ? Source::cache : Source::in_place] +=
          job_->inventory[tensor].state_bytes();
    }
  }
  go_on();
}

void Restoration::receive(const StateSent& reply) {
  const auto transfer = sending_.extract(reply.id);
  if (!transfer) return;
  end_transfer(reply, transfer.mapped().first, transfer.mapped().second);
  go_on();
}

void Restoration::end_transfer(const StateSent& reply, NodeId from, const SendState& request) {
  const NodeId to = request.to.node;
  if (!reply.failure.empty()) {
    cuts_.insert({from, to});
    last_failure_ = {reply.failure, from, to};
    return;
  }
  bytes_[from == out_->self.node ? Source::driver : Source::other_nodes] += reply.bytes;
  const std::set<StateKey> missing(reply.missing.begin(), reply.missing.end());
  for (const StateKey& key : request.keys) {
    if (missing.contains(key)) {
      point_.nodes.remove(key, from);
    } else {
      point_.nodes.add(key, {to});
      transferred_.insert({key, to});
    }
  }
}

void Restoration::receive(const ReadDone& read) {
  if (upload_) upload_->receive(read);
  go_on();
}

void Restoration::receive(const Done& reply) {
  if (lending_.erase(reply.stage) == 0 && upload_) upload_->receive(reply);
  go_on();
}

void Restoration::give_up_on(NodeId node) {
  point_.nodes.remove(node);
  std::erase_if(sending_, [&](const auto& transfer) { return transfer.second.first == node; });
  go_on();
}

std::string Restoration::summary() const {
  constexpr std::array phrases{"stayed in place", "came from the nodes' caches",
                               "came from other nodes", "came from the checkpoint's files",
                               "came from the driver"};
  std::vector<std::string> parts;
  for (const auto& [source, bytes] : bytes_) {
    if (bytes == 0) continue;
    const double mebibytes = std::max(static_cast<double>(bytes) / (1 << 20), 0.1);
    parts.push_back(
        fmt::format("{:.1f} MiB {}", mebibytes, phrases.at(static_cast<size_t>(source))));
  }
  return fmt::to_string(fmt::join(parts, ", "));
}

}  // namespace troupe::pipeline
