#include "node/status.hpp"

namespace troupe {

std::string to_string(const ActiveJob& job) {
  return fmt::format("stage {} of {} of the model '{}', for {}, since {} ago", job.stage,
                     job.stages, job.model, job.owner, actors::rough_time(job.seconds));
}

void ActiveJobs::begin(const std::string& name, ActiveJob job) {
  const std::scoped_lock lock(mutex_);
  const auto owner = owners_.find(job.driver);
  if (owner == owners_.end()) return;
  job.owner = owner->second;
  entries_.push_back({name, std::move(job), std::chrono::steady_clock::now()});
}

void ActiveJobs::end(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(entries_, [&](const Entry& entry) { return entry.name == name; });
}

std::vector<ActiveJob> ActiveJobs::list() const {
  const std::scoped_lock lock(mutex_);
  std::vector<ActiveJob> active_jobs;
  active_jobs.reserve(entries_.size());
  for (const Entry& entry : entries_) {
    const std::chrono::duration<double> age = std::chrono::steady_clock::now() - entry.start;
    active_jobs.emplace_back(entry.job).seconds = age.count();
  }
  return active_jobs;
}

std::vector<std::string> ActiveJobs::names() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> all;
  all.reserve(entries_.size());
  for (const Entry& entry : entries_) all.push_back(entry.name);
  return all;
}

void ActiveJobs::meet(NodeId node, const std::string& owner) {
  const std::scoped_lock lock(mutex_);
  owners_[node] = owner;
}

void ActiveJobs::part(NodeId node) {
  const std::scoped_lock lock(mutex_);
  owners_.erase(node);
  std::erase_if(entries_, [&](const Entry& entry) { return entry.job.driver == node; });
}

}  // namespace troupe
