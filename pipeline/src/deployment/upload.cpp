#include "deployment/upload.hpp"

#include "troupe/tensor/lazy_rows.hpp"

namespace troupe::pipeline {

Upload::Upload(Outbox& out, const Job& job, std::vector<Item> items,
               std::shared_ptr<const Weights> weights)
    : out_(&out), job_(&job), items_(std::move(items)), weights_(std::move(weights)) {
  go_on();
}

void Upload::go_on() {
  constexpr int64_t most_in_flight = 16 << 20;
  const bool has_sent_all = next_ == items_.size();
  read_id_ = 0;
  if (!unconfirmed_.empty() && (has_sent_all || bytes_ - confirmed_bytes_ > most_in_flight)) {
    for (const int stage : unconfirmed_) out_->send(job_->stage_address(stage), Sync{});
  } else if (has_sent_all) {
    is_done_ = true;
  } else if (const Item& next = items_[next_]; next.in_checkpoint) {
    out_->emit(ReadItem{read_id_ = out_->new_id(), *next.in_checkpoint});
  } else {
    out_->emit(ReadWeight{read_id_ = out_->new_id(), weights_, next.item.name, next_row_});
  }
}

void Upload::receive(const ReadDone& read) {
  if (read.id != read_id_) return;
  if (read.error) {
    error_ = read.error;
    is_done_ = true;
    return;
  }
  const auto& [item, tensor, stages, in_checkpoint] = items_[next_];
  const Assign assign{tensor, read.tensor, item.slot,
                      in_checkpoint ? std::optional(item.updates) : std::nullopt, next_row_};
  for (const int stage : stages) out_->send(job_->stage_address(stage), assign);
  unconfirmed_.insert(stages.begin(), stages.end());
  bytes_ += read.tensor.bytes();
  next_row_ += row_count(read.tensor.shape());
  if (next_row_ >= row_count(item.shape)) {
    ++next_;
    next_row_ = 0;
  }
  go_on();
}

void Upload::receive(const Done& reply) {
  if (unconfirmed_.erase(reply.stage) == 0 || !unconfirmed_.empty()) return;
  confirmed_bytes_ = bytes_;
  go_on();
}

}  // namespace troupe::pipeline
