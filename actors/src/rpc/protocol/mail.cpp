#include "rpc/protocol/mail.hpp"

#include <algorithm>

namespace troupe::rpc {

void Mail::take_id(WorkerId self) {
  self_ = self;
  last_id_ = static_cast<Id>(self) << id_bits;
}

void Mail::update(const Member& member) {
  const std::scoped_lock lock(mutex_);
  members_.resize(std::max<size_t>(members_.size(), member.worker.rank + 1));
  members_[member.worker.rank] = member;
}

void Mail::close() {
  const std::scoped_lock lock(mutex_);
  is_closed_ = true;
}

std::vector<Member> Mail::members() const {
  const std::shared_lock lock(mutex_);
  return members_;
}

std::optional<Member> Mail::member(int rank) const {
  const std::shared_lock lock(mutex_);
  return rank >= 0 && rank < std::ssize(members_) ? std::optional(members_[rank]) : std::nullopt;
}

std::optional<Member> Mail::member_at(NodeId node) const {
  const std::shared_lock lock(mutex_);
  const auto member = std::ranges::find(members_, node, &Member::node);
  return member == members_.end() ? std::nullopt : std::optional(*member);
}

Worker Mail::worker(WorkerId id) const {
  const std::shared_lock lock(mutex_);
  return members_.at(rank_of(id)).worker;
}

WorkerId Mail::resolve(const Callee& callee) const {
  const std::shared_lock lock(mutex_);
  if (const int* rank = std::get_if<int>(&callee.worker)) {
    if (*rank >= 0 && *rank < std::ssize(members_)) return members_[*rank].id();
    throw InputError("there is no worker of rank {}; the ranks are 0 to {}", *rank,
                     members_.size() - 1);
  }
  const auto& name = std::get<std::string>(callee.worker);
  for (const Member& member : members_) {
    if (member.worker.name == name) return member.id();
  }
  std::string known;
  for (const Member& member : members_) known += (known.empty() ? "" : ", ") + member.worker.name;
  throw InputError("there is no worker called '{}'; there is: {}", name, known);
}

const Member* Mail::find(WorkerId id) const {
  const int rank = rank_of(id);
  const bool is_known = !is_closed_ && rank >= 0 && rank < std::ssize(members_);
  return is_known && members_[rank].id() == id ? &members_[rank] : nullptr;
}

Worker::State Mail::state_of(WorkerId id) const {
  const std::shared_lock lock(mutex_);
  const Member* member = find(id);
  return member == nullptr ? Worker::State::lost : member->worker.state;
}

NodeId Mail::node_of(WorkerId id) const {
  const std::shared_lock lock(mutex_);
  const Member* member = find(id);
  return member != nullptr && member->worker.is_live() ? member->node : 0;
}

std::string Mail::loss_of(WorkerId id) const {
  const std::shared_lock lock(mutex_);
  if (is_closed_) return "RPC has ended on this worker";
  if (const Member* member = find(id)) return describe_loss(member->worker);
  return fmt::format("{} was lost, and has been started again",
                     members_.at(rank_of(id)).worker.name);
}

}  // namespace troupe::rpc
