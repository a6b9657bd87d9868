#include <algorithm>

#include "node/status.hpp"

namespace troupe {

std::string to_string(const ActiveJob& job) {
  return fmt::format("stage {} of {} of the model '{}', for {}, since {} ago", job.stage,
                     job.stages, job.model, job.owner, actors::rough_time(job.seconds));
}

void ActiveJobs::begin(const std::string& name, ActiveJob job) {
  const std::scoped_lock lock(mutex_);
  const std::optional<std::string> owner = links_->owner_of(job.driver);
  if (!owner) return;
  job.owner = *owner;
  entries_.push_back({name, std::move(job), std::chrono::steady_clock::now()});
}

void ActiveJobs::update(const std::string& name, JobProgress progress) {
  const std::scoped_lock lock(mutex_);
  const auto entry = std::ranges::find(entries_, name, &Entry::name);
  if (entry != entries_.end()) entry->job.progress = std::move(progress);
}

void ActiveJobs::describe_worker_with(std::function<std::optional<WorkerReport>()> describe) {
  const std::scoped_lock lock(mutex_);
  describe_worker_ = std::move(describe);
}

std::optional<WorkerReport> ActiveJobs::worker() const {
  std::unique_lock lock(mutex_);
  const auto describe = describe_worker_;
  lock.unlock();
  return describe ? describe() : std::nullopt;
}

bool ActiveJobs::contains(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::count(entries_, name, &Entry::name) > 0;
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

void ActiveJobs::keep(const std::string& keeper, std::vector<KeptState> kept) {
  const std::scoped_lock lock(mutex_);
  keeper_ = keeper;
  kept_ = std::move(kept);
}

std::vector<KeptState> ActiveJobs::kept() const {
  const std::scoped_lock lock(mutex_);
  return kept_;
}

std::vector<std::string> ActiveJobs::needed_actors() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> names(entries_.size());
  std::ranges::transform(entries_, names.begin(), &Entry::name);
  if (std::ranges::any_of(kept_, [](const KeptState& state) { return state.driver != 0; })) {
    names.push_back(keeper_);
  }
  return names;
}

void ActiveJobs::end_all_of(NodeId driver) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(entries_, [&](const Entry& entry) { return entry.job.driver == driver; });
}

}  // namespace troupe
