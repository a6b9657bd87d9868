#include "checkpoint/store.hpp"

#include <algorithm>
#include <array>

#include "checkpoint/identity.hpp"
#include "troupe/actors/launcher.hpp"
#include "troupe/tensor/autograd.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::pipeline {
namespace {

/// How many tensors a rule remembers per parameter, found by letting it update a small one.
int64_t slots_of(const OptimizerSpec& optimizer, bool is_hidden_matrix) {
  const NoGrad no_grad;
  optim::State state{.steps = 1};
  const Tensor parameter = ones({2, 2});
  if (!is_hidden_matrix) optim::exclude_from_muon(parameter);
  try {
    optimizer.make()({parameter, ones({2, 2}), 1, optimizer.lr, &state});
  } catch (const std::exception&) {
    return 2;  // It wants other parameters than that. This is what AdamW keeps.
  }
  return std::ssize(state.tensors);
}

std::string describe(const Rounding& rounding) {
  return fmt::format("{} microbatches, {} replicas and {} on {}", rounding.microbatches,
                     rounding.replicas, rounding.precision, rounding.device);
}

std::vector<StateItem> items_of(const std::vector<CheckpointManifest::Entry>& entries) {
  std::vector<StateItem> items(entries.size());
  std::ranges::transform(entries, items.begin(), &CheckpointManifest::Entry::item);
  return items;
}

}  // namespace

CheckpointStore::CheckpointStore(const CheckpointOptions& options, const Job& job,
                                 WeightSource& source, Rounding rounding)
    : job_(&job),
      source_(&source),
      common_manifest_{
          .notes = options.notes, .rounding = std::move(rounding), .source = source.name()} {
  if (options.folder.empty()) return;
  folder_.emplace(options.folder);
  common_manifest_.identity = identity_of(job, options.identity);
  using Earlier = CheckpointOptions::Earlier;
  if (options.every < 0)
    throw InputError("cannot write a checkpoint every {} steps", options.every);
  if (const std::string launched = launcher_job(); !launched.empty()) {
    common_manifest_.notes[launcher_note] = launched;
  }
  resumes_ = options.earlier == Earlier::resume || is_requeued_run(options.folder);
  if (options.earlier == Earlier::refuse && !resumes_ && !folder_->list().empty()) {
    throw InputError("{} holds an earlier run's checkpoints; resume or overwrite them",
                     folder_->path().string());
  }
  CheckpointManifest trial = common_manifest_;
  for (const TensorInfo& info : job.inventory) trial.entries.push_back({{info.owner.name}});
  trial.text();
  expect_room(options.spare_bytes);
  if (!resumes_) RunRecord::remove(options.folder);
  if (options.earlier == Earlier::overwrite && !resumes_) folder_->remove_all_but({});
}

void CheckpointStore::expect_room(int64_t spare_bytes) const {
  const Job& job = *job_;
  std::vector<std::array<int64_t, 2>> slots;
  slots.reserve(job.groups.size());
  for (const ParameterGroup& group : job.groups) {
    slots.push_back({slots_of(group.optimizer, false), slots_of(group.optimizer, true)});
  }
  int64_t each = 0;
  for (const TensorInfo& info : job.inventory) {
    if (source_->sourced().contains(info.owner.name)) continue;
    each += info.shape.product() * size_of(info.dtype) *
            (1 + (info.trained ? slots[job.group_of(info)][info.muon_matrices > 0 ? 1 : 0] : 0));
  }
  const int64_t needed = 3 * each + spare_bytes;  // Two are kept while the next is written.
  if (const int64_t room = folder_->room(); room < needed) {
    throw InputError(
        "{} has room for {} MiB, and the run needs {} MiB there, for three checkpoints of {} MiB; "
        "free some space, or choose another folder",
        folder_->path().string(), room >> 20, (needed >> 20) + 1, (each >> 20) + 1);
  }
}

std::optional<int64_t> CheckpointStore::resume(const std::function<void(const PipeEvent&)>& warn) {
  const std::vector<int64_t> present = folder_ ? folder_->list() : std::vector<int64_t>();
  for (const int64_t steps : present) {
    try {
      open_ = folder_->open(steps);
    } catch (const LaterFormat& error) {
      throw InputError("cannot open {}: {}", folder_->path_of(steps).string(), error.what());
    } catch (const Error& error) {
      warn(damage_warning(folder_->path(), steps, error.what()));
      continue;
    }
    const CheckpointManifest& manifest = open_->manifest;
    expect_same_tensors(*open_, job_->inventory);
    expect_same_facts(open_->path, manifest.identity, common_manifest_.identity);
    source_->resume(*open_);
    if (describe(manifest.rounding) != describe(common_manifest_.rounding)) {
      warn({PipeEvent::Kind::warning, steps,
            fmt::format("the run had {}, and now has {}, so its sums will round differently",
                        describe(manifest.rounding), describe(common_manifest_.rounding))});
    }
    resumed_path_ = open_->path;
    resumed_loader_ = manifest.loader;
    resumed_notes_ = manifest.notes;
    is_just_checked_ = true;
    return steps;
  }
  if (present.empty()) return std::nullopt;
  throw InputError(
      "cannot resume: every checkpoint in {} is damaged; restore one from a copy, or overwrite "
      "them",
      folder_->path().string());
}

RunRecord CheckpointStore::identify_run(uint64_t fresh_id) {
  if (!folder_) return {fresh_id};
  RunRecord record{fresh_id, common_manifest_};
  Checksum tensors;
  for (const TensorInfo& info : job_->inventory) {
    tensors.add(encode(std::tuple(info.owner.name, info.shape, info.held, info.trained)).body);
  }
  record.manifest.identity["tensors"] = tensors.text();
  for (const std::string& weight : source_->frozen()) {
    record.manifest.sourced.push_back({{weight}, source_->checksum(weight)});
  }
  const std::optional<RunRecord> earlier = RunRecord::read(folder_->path());
  if (earlier && earlier->leads_to(record.manifest, resumed_notes_)) {
    record.run = earlier->run;
    record.starts = earlier->starts;
    record.manifest.loader = earlier->manifest.loader;
  }
  ++record.starts;
  return record_.emplace(std::move(record));
}

void CheckpointStore::record_start() {
  if (record_) record_->write(folder_->path());
}

Facts CheckpointStore::attach() {
  resumed_path_ = folder_->path();
  return resumed_loader_ = record_.value().manifest.loader;
}

// A program that fits on several loaders in turn passes over those that it is through with.
void CheckpointStore::check_loader(const Facts& loader, bool has_steps_left) {
  if (has_steps_left) expect_same_facts(resumed_path_, resumed_loader_, loader);
  if (has_steps_left || loader == resumed_loader_) resumed_loader_.clear();
  if (!record_ || !has_steps_left || record_->manifest.loader == loader) return;
  record_->manifest.loader = loader;
  record_->write(folder_->path());
}

std::variant<Written, ReadDone> CheckpointStore::perform(const DiskCommand& command) {
  ReadDone read;
  try {
    if (const auto* wanted = std::get_if<OpenCheckpoint>(&command)) {
      read.id = wanted->id;
      read = open(*wanted);
    } else if (const auto* item = std::get_if<ReadItem>(&command)) {
      read.id = item->id;
      read.tensor = tensor(item->item).read();
    } else {
      folder_ ? write(command) : write_scratch(command);
    }
  } catch (...) {
    read.error = std::current_exception();
    draft_.reset();
    scratch_draft_.reset();
  }
  if (read.id == 0) return Written{read.error};
  return read;
}

ReadDone CheckpointStore::open(const OpenCheckpoint& command) {
  if (scratch_) return {.id = command.id, .items = scratch_->items()};
  if (!std::exchange(is_just_checked_, false)) open_ = folder_->open(command.steps);
  return {
      .id = command.id, .items = items_of(open_.value().manifest.entries), .spans = open_->spans};
}

LazyTensor CheckpointStore::tensor(size_t item) const {
  return scratch_ ? scratch_->tensor(item) : open_.value().tensors.at(item);
}

void CheckpointStore::write(const DiskCommand& command) try {
  if (const auto* begin = std::get_if<BeginDraft>(&command)) {
    open_.reset();  // An open file would keep its room on the disk after its removal.
    is_just_checked_ = false;
    CheckpointManifest manifest = common_manifest_;
    manifest.steps = begin->steps;
    manifest.loader = begin->loader;
    for (const StateItem& item : begin->items) manifest.entries.push_back({item});
    for (const StateItem& item : begin->sourced) {
      manifest.sourced.push_back({item, source_->checksum(item.name)});
    }
    draft_.emplace(*folder_, std::move(manifest), begin->shards);
  } else if (const auto* shard = std::get_if<AddShard>(&command)) {
    if (draft_) draft_->add(*shard);
  } else if (const auto* append = std::get_if<AppendToDraft>(&command)) {
    if (draft_) draft_->append(append->elements);
  } else {
    if (const auto* publish = std::get_if<PublishDraft>(&command); publish != nullptr && draft_) {
      const int64_t steps = draft_->steps();
      draft_->publish();
      // A checkpoint that replaces another of its own step leaves the older one in place.
      if (publish->previous != steps)
        folder_->remove_all_but({steps, publish->previous.value_or(steps)});
    }
    draft_.reset();
  }
} catch (const std::filesystem::filesystem_error& error) {
  throw Error("cannot write {}: {}", error.path1().string(), error.code().message());
}

void CheckpointStore::write_scratch(const DiskCommand& command) {
  if (const auto* begin = std::get_if<BeginDraft>(&command)) {
    scratch_draft_.emplace(begin->items);
  } else if (const auto* append = std::get_if<AppendToDraft>(&command)) {
    if (scratch_draft_) scratch_draft_->append(append->elements);
  } else {
    if (std::holds_alternative<PublishDraft>(command) && scratch_draft_)
      scratch_.swap(scratch_draft_);
    scratch_draft_.reset();
  }
}

}  // namespace troupe::pipeline
