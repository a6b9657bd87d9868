#include "driver/checkpoint_writer.hpp"

#include <algorithm>

#include "checkpoint/folder.hpp"

namespace troupe::pipeline {

void CheckpointWriter::begin(const Job& job, BeginDraft draft, std::set<std::string> sourced,
                             std::optional<int64_t> previous) {
  *this = CheckpointWriter(*out_, folder_);
  state_ = State::capturing;
  job_ = &job;
  snapshot_ = out_->new_id();
  draft_ = std::move(draft);
  sourced_ = std::move(sourced);
  previous_ = previous;
  begun_ = out_->now;
  for (int stage = 0; stage < job.mesh.depth(); ++stage) {
    out_->send(job.stage_address(stage), Capture{snapshot_});
  }
}

void CheckpointWriter::cancel() {
  if (!is_reading()) return;
  state_ = State::discarding;
  write(DiscardDraft{});
}

bool CheckpointWriter::holds_back_update() const {
  const auto is_unread = [](const Shard& shard) {
    return !shard.result || shard.result == ShardWritten::Result::unseen;
  };
  if (state_ == State::sharding) return std::ranges::any_of(shards_, is_unread);
  return state_ == State::capturing || (state_ == State::downloading && appended_ < unfrozen_);
}

void CheckpointWriter::receive(const Captured& captured) {
  if (state_ != State::capturing || captured.snapshot != snapshot_) return;
  listings_.push_back(captured);
  if (std::ssize(listings_) < job_->mesh.depth()) return;
  list_items();
  // Local nodes reach the driver through shared memory, so one file serves as well.
  const bool has_shards = !folder_.empty() && !job_->mesh.is_local();
  for (int stage = 0; has_shards && stage < job_->mesh.depth(); ++stage) {
    draft_.shards.push_back(
        fmt::format("tensors-{}-{:08x}.bin", stage, out_->new_version_id() >> 32));
    shards_.push_back({{draft_.shards.back()}});
  }
  write(draft_);
  state_ = State::sharding;
  if (!has_shards) download();
}

// The order of the items does not depend on the split.
void CheckpointWriter::list_items() {
  std::map<std::string_view, bool> frozen;
  for (const TensorInfo& info : job_->inventory) frozen[info.owner.name] = is_frozen(info);
  std::map<std::tuple<bool, std::string, std::string>, std::pair<const Captured*, size_t>> sorted;
  for (const Captured& listing : listings_) {
    for (size_t i = 0; const StateItem& item : listing.items) {
      sorted[{frozen[item.name], item.name, item.slot}] = {&listing, i++};
    }
  }
  for (const auto& [key, place] : sorted) {
    const auto& [listing, index] = place;
    const StateItem& item = listing->items[index];
    if (sourced_.contains(item.name)) {
      draft_.sourced.push_back(item);
      continue;
    }
    draft_.items.push_back(item);
    sources_.push_back({listing->stage, index, item, frozen[item.name]});
  }
}

void CheckpointWriter::offer_shards() {
  std::vector<WriteShard> requests(shards_.size());
  for (size_t i = 0; const Source& source : sources_) {
    shards_[source.stage].contents.items.push_back(i++);
    requests[source.stage].items.push_back(source.index);
    requests[source.stage].unfrozen += source.is_frozen ? 0 : 1;
  }
  for (int stage = 0; WriteShard & request : requests) {
    request.snapshot = snapshot_;
    request.path = draft_path(folder_, draft_.steps) / shards_[stage].contents.file;
    out_->send(job_->stage_address(stage++), std::move(request));
  }
}

void CheckpointWriter::receive(const ShardWritten& reply) {
  using Result = ShardWritten::Result;
  if (state_ != State::sharding || reply.snapshot != snapshot_) return;
  if (reply.result == Result::failed) {
    error_ =
        std::make_exception_ptr(Error("{}: {}", job_->mesh.describe(reply.stage), reply.cause));
    cancel();
    return;
  }
  Shard& shard = shards_.at(reply.stage);
  shard.result = reply.result;
  shard.contents.checksums = reply.checksums;
  if (reply.result == Result::synced) write(shard.contents);
  const auto is_over = [](const Shard& any) { return any.result && any.result != Result::read; };
  if (std::ranges::all_of(shards_, is_over)) download();
}

void CheckpointWriter::download() {
  constexpr int64_t chunk_bytes = 1 << 20;
  for (const auto& [stage, index, item, is_frozen] : sources_) {
    if (!shards_.empty() && shards_[stage].result == ShardWritten::Result::synced) continue;
    const int64_t elements = item.shape.product();
    const int64_t per_chunk = chunk_bytes / size_of(item.dtype);
    for (int64_t first = 0; first < elements; first += per_chunk) {
      const int64_t count = std::min(per_chunk, elements - first);
      chunks_.emplace_back(stage, ReadChunk{snapshot_, chunks_.size(), index, first, count});
    }
    if (!is_frozen) unfrozen_ = chunks_.size();
  }
  state_ = State::downloading;
  pump();
}

void CheckpointWriter::receive(Chunk chunk) {
  if (state_ != State::downloading || chunk.snapshot != snapshot_) return;
  early_[chunk.number] = std::move(chunk.elements);
  for (; auto next = early_.extract(appended_); ++appended_) write(AppendToDraft{next.mapped()});
  pump();
}

// A chunk counts against the window until it is on disk, so a slow disk fills no memory.
void CheckpointWriter::pump() {
  constexpr size_t window = 8;
  for (; asked_ < chunks_.size() && asked_ - appended_ + unanswered_ < window; ++asked_) {
    out_->send(job_->stage_address(chunks_[asked_].first), chunks_[asked_].second);
  }
  if (appended_ < chunks_.size()) return;
  state_ = State::publishing;
  write(PublishDraft{previous_});
}

void CheckpointWriter::write(DiskCommand command) {
  ++unanswered_;
  out_->emit(std::move(command));
}

void CheckpointWriter::receive(const Written& written) {
  --unanswered_;
  if (!error_) error_ = written.error;
  if (error_) cancel();
  if (state_ == State::sharding && !std::exchange(are_shards_offered_, true)) offer_shards();
  if (state_ == State::downloading) pump();
  if (is_reading() || unanswered_ > 0) return;
  result_ = {state_ == State::publishing && !error_, error_, out_->now - begun_};
  state_ = State::idle;
}

}  // namespace troupe::pipeline
