#include "stage/work_list.hpp"

namespace troupe::pipeline {

void Agenda::add(uint64_t pass, const std::vector<Action>& actions) {
  for (const Action& action : actions) {
    list_.emplace_back([this, pass, action] { return take(pass, action); });
  }
  poll();
}

void Agenda::add(Errand errand) {
  list_.push_back(std::move(errand));
  poll();
}

void Agenda::offer(Offer offer) {
  const Key key{offer.pass, offer.partition, offer.microbatch, offer.forward};
  offers_.emplace(key, std::move(offer));
  poll();
}

void Agenda::poll() {
  for (; !list_.empty(); list_.pop_front()) {
    Stream::Job job = list_.front()();
    if (!job) return;
    start_(std::move(job));
  }
}

void Agenda::clear() {
  list_.clear();
  offers_.clear();
}

Stream::Job Agenda::take(uint64_t pass, const Action& action) {
  const bool forward = action.kind == Action::Kind::forward;
  const auto offer = offers_.find({pass, action.partition, action.microbatch, forward});
  if (offer == offers_.end()) return nullptr;
  Stream::Job job = offer->second.job(action);
  if (action.kind != Action::Kind::input_gradient) offers_.erase(offer);
  return job;
}

}  // namespace troupe::pipeline
