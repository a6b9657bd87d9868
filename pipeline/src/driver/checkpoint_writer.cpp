#include "driver/checkpoint_writer.hpp"

namespace troupe::pipeline {

void CheckpointWriter::begin(const Job& job, BeginDraft draft, std::set<std::string> sourced,
                             std::optional<int64_t> previous) {
  *this = CheckpointWriter(*out_);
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
  return state_ == State::capturing || (state_ == State::downloading && appended_ < unfrozen_);
}

void CheckpointWriter::receive(const Captured& captured) {
  if (state_ != State::capturing || captured.snapshot != snapshot_) return;
  listings_.push_back(captured);
  if (std::ssize(listings_) < job_->mesh.depth()) return;
  list_chunks();
  state_ = State::downloading;
  write(std::move(draft_));
  pump();
}

// The order of the items does not depend on the split.
void CheckpointWriter::list_chunks() {
  constexpr int64_t chunk_bytes = 1 << 20;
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
    const int64_t elements = item.shape.product();
    const int64_t per_chunk = chunk_bytes / size_of(item.dtype);
    for (int64_t first = 0; first < elements; first += per_chunk) {
      const int64_t count = std::min(per_chunk, elements - first);
      const ReadChunk request{snapshot_, chunks_.size(), index, first, count};
      chunks_.emplace_back(listing->stage, request);
    }
    if (!frozen[item.name]) unfrozen_ = chunks_.size();
  }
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
  if (state_ == State::downloading) pump();
  if (state_ == State::downloading || unanswered_ > 0) return;
  result_ = {state_ == State::publishing && !error_, error_, out_->now - begun_};
  state_ = State::idle;
}

}  // namespace troupe::pipeline
