#include "rpc/protocol/mail.hpp"

#include <algorithm>

namespace troupe::rpc {

void Mail::open(Exchange& exchange, std::vector<Member> members, int rank) {
  const std::scoped_lock lock(mutex_);
  exchange_ = &exchange;
  members_ = std::move(members);
  rank_ = rank;
  last_id_ = static_cast<Id>(rank) << id_bits;
}

void Mail::close() {
  const std::scoped_lock lock(mutex_);
  exchange_ = nullptr;
}

int Mail::rank_of(const Callee& callee) const {
  if (const int* rank = std::get_if<int>(&callee.worker)) {
    if (*rank >= 0 && *rank < size()) return *rank;
    throw InputError("there is no worker of rank {}; the ranks are 0 to {}", *rank, size() - 1);
  }
  const auto& name = std::get<std::string>(callee.worker);
  for (const Member& member : members_) {
    if (member.worker.name == name) return member.worker.rank;
  }
  std::string known;
  for (const Member& member : members_) known += (known.empty() ? "" : ", ") + member.worker.name;
  throw InputError("there is no worker called '{}'; there is: {}", name, known);
}

std::optional<int> Mail::rank_at(NodeId node) const {
  const auto member = std::ranges::find(members_, node, &Member::node);
  return member == members_.end() ? std::nullopt : std::optional(member->worker.rank);
}

}  // namespace troupe::rpc
