#include "rpc/state/contexts.hpp"

namespace troupe::rpc {

std::shared_ptr<ContextState> Contexts::create() {
  const auto state = std::make_shared<ContextState>(mail_->new_id());
  const std::scoped_lock lock(mutex_);
  entries_[state->id()].state = state;
  return state;
}

std::shared_ptr<ContextState> Contexts::enter(Id id, int caller) {
  if (id == 0) return nullptr;
  const int creator = maker_of(id);
  const std::scoped_lock lock(mutex_);
  if (const auto found = entries_.find(id); found != entries_.end()) return found->second.state;
  if (creator == mail_->rank() || creator >= mail_->size() || lost_.contains(creator))
    return nullptr;
  if (caller != creator) mail_->send(creator, EnterContext{id, mail_->rank()});
  return entries_[id].state = std::make_shared<ContextState>(id);
}

std::shared_ptr<ContextState> Contexts::find(Id id) const {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(id);
  return found == entries_.end() ? nullptr : found->second.state;
}

void Contexts::note_member(Id id, int worker) {
  if (maker_of(id) != mail_->rank() || worker == mail_->rank()) return;
  const std::scoped_lock lock(mutex_);
  if (const auto found = entries_.find(id); found != entries_.end()) {
    found->second.members.insert(worker);
  } else {
    mail_->send(worker, EndContext{id});
  }
}

void Contexts::end(Id id) {
  std::unique_lock lock(mutex_);
  const auto entry = entries_.extract(id);
  lock.unlock();
  if (!entry) return;
  for (const int member : entry.mapped().members) mail_->send(member, EndContext{id});
  entry.mapped().state->end();
}

void Contexts::lose(int worker) {
  std::vector<Id> orphans;
  {
    const std::scoped_lock lock(mutex_);
    lost_.insert(worker);
    for (const auto& [id, entry] : entries_) {
      if (maker_of(id) == worker) orphans.push_back(id);
    }
  }
  for (const Id id : orphans) end(id);
}

int64_t Contexts::count() const {
  const std::scoped_lock lock(mutex_);
  return std::ssize(entries_);
}

}  // namespace troupe::rpc
