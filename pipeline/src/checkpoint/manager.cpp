#include "checkpoint/manager.hpp"

#include <algorithm>

#include "checkpoint/identity.hpp"
#include "troupe/tensor/autograd.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::pipeline {
namespace {

/// How many tensors a rule remembers per parameter, found by letting it update a small one.
int64_t slots_of(const OptimizerSpec& optimizer) {
  const NoGrad no_grad;
  optim::State state{.steps = 1};
  try {
    optimizer.make()({ones({2, 2}), ones({2, 2}), 1, optimizer.lr, &state});
  } catch (const std::exception&) {
    return 2;  // It wants other parameters than that. This is what AdamW keeps.
  }
  return std::ssize(state.tensors);
}

std::string describe(const Rounding& rounding) {
  return fmt::format("{} microbatches, {} replicas, {} threads per stage and {} on {}",
                     rounding.microbatches, rounding.replicas, std::max(rounding.threads, 1),
                     rounding.precision, rounding.device);
}

}  // namespace

CheckpointManager::CheckpointManager(const CheckpointOptions& options, const Job& job,
                                     Rounding rounding, Announce announce)
    : folder_(options.folder),
      every_(options.every),
      blank_{.identity = identity_of(job, options.identity),
             .notes = options.notes,
             .rounding = std::move(rounding)},
      announce_(std::move(announce)) {
  using enum CheckpointOptions::Earlier;
  if (every_ < 0) throw InputError("cannot write a checkpoint every {} steps", every_);
  if (options.earlier == refuse && !folder_.list().empty()) {
    throw InputError("{} holds an earlier run's checkpoints; resume or overwrite them",
                     folder_.path().string());
  }
  CheckpointManifest trial = blank_;
  for (const TensorInfo& info : job.inventory) trial.entries.push_back({{info.owner.name}});
  trial.text();
  expect_room(job, options.spare_bytes);
  if (options.earlier == overwrite) folder_.remove_all_but({});
}

void CheckpointManager::expect_room(const Job& job, int64_t spare_bytes) const {
  std::vector<int64_t> slots;
  slots.reserve(job.groups.size());
  for (const ParameterGroup& group : job.groups) slots.push_back(slots_of(group.optimizer));
  int64_t each = 0;
  for (const TensorInfo& info : job.inventory) {
    each += info.shape.product() * size_of(info.dtype) *
            (1 + (info.trained ? slots[job.group_of(info)] : 0));
  }
  const int64_t needed = 3 * each + spare_bytes;  // Two are kept while the next is written.
  if (const int64_t room = folder_.room(); room < needed) {
    throw InputError(
        "{} has room for {} MiB, and the run needs {} MiB there, for three checkpoints of {} MiB; "
        "free some space, or choose another folder",
        folder_.path().string(), room >> 20, (needed >> 20) + 1, (each >> 20) + 1);
  }
}

std::optional<Checkpoint> CheckpointManager::resume(const Inventory& inventory) {
  const std::vector<int64_t> present = folder_.list();
  for (const int64_t steps : present) {
    std::optional<Checkpoint> checkpoint = open(steps);
    if (!checkpoint) continue;
    const CheckpointManifest& manifest = checkpoint->manifest;
    expect_same_tensors(*checkpoint, inventory);
    expect_same_facts(checkpoint->path, manifest.identity, blank_.identity);
    if (describe(manifest.rounding) != describe(blank_.rounding)) {
      announce_({PipeEvent::Kind::warning, steps,
                 fmt::format("the run had {}, and now has {}, so its sums will round differently",
                             describe(manifest.rounding), describe(blank_.rounding))});
    }
    resumed_loader_ = manifest.loader;
    return checkpoint;
  }
  if (present.empty()) return std::nullopt;
  throw InputError(
      "cannot resume: every checkpoint in {} is damaged; restore one from a copy, or overwrite "
      "them",
      folder_.path().string());
}

// A program that fits on several loaders in turn passes over those that it is through with.
void CheckpointManager::use_loader(Facts loader, bool reads_on) {
  if (reads_on && newest_) expect_same_facts(folder_.path_of(*newest_), resumed_loader_, loader);
  if (reads_on || loader == resumed_loader_) resumed_loader_.clear();
  blank_.loader = std::move(loader);
}

std::optional<Checkpoint> CheckpointManager::open(int64_t steps) try {
  newest_.reset();
  Checkpoint checkpoint = folder_.open(steps);
  newest_ = steps;
  return checkpoint;
} catch (const LaterFormat& error) {
  throw InputError("cannot open {}: {}", folder_.path_of(steps).string(), error.what());
} catch (const Error& error) {
  announce_({PipeEvent::Kind::warning, steps,
             fmt::format("the checkpoint {} is damaged, and is passed over: {}",
                         folder_.path_of(steps).string(), error.what())});
  return std::nullopt;
}

std::string CheckpointManager::refuge() const {
  if (!newest_) return "there is no whole checkpoint yet";
  return fmt::format("the run can be resumed from {}", folder_.path_of(*newest_).string());
}

bool CheckpointManager::is_due(int64_t steps) const {
  using namespace std::chrono_literals;
  if (every_ > 0) return steps % every_ == 0;
  const Clock::time_point now = Clock::now();
  const auto interval = std::clamp<Clock::duration>((now - start_) / 10, 10s, 10min);
  return !is_writing() && now - last_begun_ >= std::max(interval, 20 * last_took_);
}

void CheckpointManager::begin(std::unique_ptr<Download> download) {
  download_ = std::move(download);
  last_begun_ = Clock::now();
  std::vector<int64_t> kept{download_->steps()};
  if (newest_) kept.push_back(*newest_);
  const bool replaces_newest = newest_ == download_->steps();
  writing_ = std::async(std::launch::async, [=, this, manifest = blank_, begun = last_begun_] {
    folder_.write(manifest, *download_);
    if (!replaces_newest) folder_.remove_all_but(kept);
    return Clock::now() - begun;
  });
}

bool CheckpointManager::is_done(std::chrono::milliseconds wait) const {
  return writing_.wait_for(wait) == std::future_status::ready;
}

int64_t CheckpointManager::finish() {
  writing_.wait();
  const int64_t steps = std::exchange(download_, nullptr)->steps();
  try {
    last_took_ = writing_.get();
  } catch (const NodeLoss&) {
    throw;
  } catch (const Error& error) {
    throw Error("the checkpoint of step {} has failed: {}; {}", steps, error.what(), refuge());
  }
  newest_ = steps;
  announce_({PipeEvent::Kind::checkpoint, steps,
             fmt::format("wrote {} in {:.1f} s", folder_.path_of(steps).string(),
                         std::chrono::duration<double>(last_took_).count())});
  return steps;
}

void CheckpointManager::cancel() const {
  if (download_) download_->cancel();
}

}  // namespace troupe::pipeline
