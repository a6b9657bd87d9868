#include "node/status.hpp"

namespace troupe {

std::string to_string(const Duty& duty) {
  return fmt::format("stage {} of {} of the model '{}', for {}, since {} ago", duty.stage,
                     duty.stages, duty.model, duty.owner, actors::rough_time(duty.seconds));
}

void Duties::begin(const std::string& name, Duty duty) {
  const std::scoped_lock lock(mutex_);
  const auto owner = owners_.find(duty.driver);
  if (owner == owners_.end()) return;
  duty.owner = owner->second;
  entries_.push_back({name, std::move(duty), std::chrono::steady_clock::now()});
}

void Duties::end(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(entries_, [&](const Entry& entry) { return entry.name == name; });
}

std::vector<Duty> Duties::list() const {
  const std::scoped_lock lock(mutex_);
  std::vector<Duty> duties;
  duties.reserve(entries_.size());
  for (const Entry& entry : entries_) {
    const std::chrono::duration<double> age = std::chrono::steady_clock::now() - entry.start;
    duties.emplace_back(entry.duty).seconds = age.count();
  }
  return duties;
}

void Duties::meet(NodeId node, const std::string& owner) {
  const std::scoped_lock lock(mutex_);
  owners_[node] = owner;
}

void Duties::part(NodeId node) {
  const std::scoped_lock lock(mutex_);
  owners_.erase(node);
  std::erase_if(entries_, [&](const Entry& entry) { return entry.duty.driver == node; });
}

}  // namespace troupe
