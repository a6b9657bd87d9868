#include "rpc/state/context_state.hpp"

#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/sweep.hpp"

namespace troupe::rpc {
namespace {

thread_local Id sweeping = 0;

}  // namespace

uint64_t Crossing::sequence() const {
  return std::visit([](const auto& either) { return either->node().sequence(); }, end);
}

bool ContextState::has_ended() const {
  const std::scoped_lock lock(mutex_);
  return has_ended_;
}

void ContextState::end() {
  decltype(crossings_) graph;  // Freed outside the lock, since its nodes may hold anything.
  const std::scoped_lock lock(mutex_);
  has_ended_ = true;
  graph.swap(crossings_);
  sums_.clear();
}

void ContextState::add(Crossing crossing) {
  const std::scoped_lock lock(mutex_);
  if (!has_ended_) crossings_.emplace(crossing.sequence(), crossing);
}

std::vector<Crossing> ContextState::crossings() const {
  const std::scoped_lock lock(mutex_);
  std::vector<Crossing> all;
  all.reserve(crossings_.size());
  for (const auto& [sequence, crossing] : crossings_) all.push_back(crossing);
  return all;
}

void ContextState::accumulate(const Tensor& leaf, const autograd::Gradient& gradient) {
  autograd::note_context_gradient(leaf, autograd::ContextGradient::unread);
  if (autograd::is_fetched_copy(leaf)) has_reached_copy = true;
  if (const Tensor sum = this->gradient(leaf); sum.defined()) {
    gradient.write(sum, true);
    return;
  }
  const Tensor sum = empty_like(leaf);
  gradient.write(sum, false);
  const std::scoped_lock lock(mutex_);
  if (!has_ended_) sums_[&leaf.history()] = {leaf, sum};
}

Tensor ContextState::gradient(const Tensor& leaf) const {
  const autograd::History* key = &leaf.history();
  const std::scoped_lock lock(mutex_);
  const auto found = sums_.find(key);
  return found == sums_.end() ? Tensor() : found->second.gradient;
}

std::function<void()> ContextState::guard() const {
  return [id = id_] {
    if (sweeping == id) return;
    throw Error(
        "backward: a tensor came from another worker in context {}, so only that context's "
        "backward can pass it; or else detach() it",
        id);
  };
}

void ContextState::set_sweeping(Id context) { sweeping = context; }

}  // namespace troupe::rpc
