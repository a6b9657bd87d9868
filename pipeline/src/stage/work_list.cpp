#include "stage/work_list.hpp"

namespace troupe::pipeline {

void WorkList::add(uint64_t pass, const std::vector<Action>& actions) {
  for (const Action& action : actions) {
    list_.emplace_back([this, pass, action] { return take(pass, action); });
  }
  poll();
}

void WorkList::add(Item item) {
  list_.push_back(std::move(item));
  poll();
}

void WorkList::offer(Offer offer) {
  const Key key{offer.pass, offer.partition, offer.microbatch, offer.forward};
  offers_.emplace(key, std::move(offer));
  poll();
}

void WorkList::poll() {
  for (; !list_.empty(); list_.pop_front()) {
    Stream::Task task = list_.front()();
    if (!task) return;
    start_(std::move(task));
  }
}

void WorkList::clear() {
  list_.clear();
  offers_.clear();
}

Stream::Task WorkList::take(uint64_t pass, const Action& action) {
  const bool forward = action.kind == Action::Kind::forward;
  const auto offer = offers_.find({pass, action.partition, action.microbatch, forward});
  if (offer == offers_.end()) return nullptr;
  Stream::Task task = offer->second.task(action);
  if (action.kind != Action::Kind::input_gradient) offers_.erase(offer);
  return task;
}

}  // namespace troupe::pipeline
