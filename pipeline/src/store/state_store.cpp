#include "store/state_store.hpp"

#include <algorithm>

namespace troupe::pipeline {

StateListed StateStore::claim(const ListState& request) {
  driver_ = request.driver;
  claimed_ = request.id;
  cacheable_ = {request.cacheable.begin(), request.cacheable.end()};
  arriving_.clear();
  StateListed listing{request.id};
  for (auto& [key, entry] : entries_) {
    listing.in_memory.push_back(key);
    entry.transfer = 0;
  }
  if (!request.wants_versions) return listing;
  for (const auto& [id, version] : versions_) listing.versions.push_back(version);
  return listing;
}

void StateStore::add(const KeptTensors& tensors, const std::optional<Version>& version) {
  for (const auto& [key, tensor] : tensors) entries_[key] = {tensor};
  if (version) versions_[version->id] = *version;
}

KeptTensors StateStore::receive(const StatePiece& piece) {
  KeptTensors complete;
  std::span<const std::byte> bytes(piece.bytes.raw_data(), piece.bytes.bytes());
  const bool is_wanted = piece.driver == driver_.name && piece.transfer > claimed_;
  for (const StatePiece::Part& part : piece.parts) {
    if (!is_wanted || (!part.layout && !arriving_.contains(piece.transfer))) {
      throw Error("the transfer was called off");
    }
    if (part.bytes > std::ssize(bytes)) throw Error("a piece is shorter than its parts");
    if (part.layout) arriving_[piece.transfer] = std::make_shared<KeptTensor>(*part.layout);
    const KeptPtr tensor = arriving_.at(piece.transfer);
    tensor->write(part.position, bytes.first(part.bytes));
    bytes = bytes.subspan(part.bytes);
    if (part.position + part.bytes < tensor->layout().bytes()) continue;
    arriving_.erase(piece.transfer);
    entries_[part.key] = {tensor, piece.transfer};
    complete.emplace_back(part.key, tensor);
  }
  return complete;
}

KeptTensors StateStore::find(const std::vector<StateKey>& keys) const {
  KeptTensors tensors;
  tensors.reserve(keys.size());
  for (const StateKey& key : keys) {
    const auto found = entries_.find(key);
    tensors.emplace_back(key, found == entries_.end() ? nullptr : found->second.tensor);
  }
  return tensors;
}

void StateStore::retain(const RetainState& request) {
  const std::set<StateKey> keys(request.keys.begin(), request.keys.end());
  std::erase_if(entries_, [&](const auto& entry) {
    return !keys.contains(entry.first) && entry.second.transfer < request.id;
  });
  std::erase_if(arriving_, [&](const auto& entry) { return entry.first < request.id; });
  std::erase_if(versions_, [&](const auto& entry) {
    return std::ranges::count(request.versions, entry.first) == 0;
  });
}

KeptState StateStore::summary() const {
  KeptState state;
  for (const auto& [key, entry] : entries_) state.bytes += entry.tensor->layout().bytes();
  for (const auto& [id, version] : versions_) state.step = std::max(state.step, version.steps);
  return state;
}

}  // namespace troupe::pipeline
