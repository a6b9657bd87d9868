#include "rpc/state/contexts.hpp"

namespace troupe::rpc {

std::shared_ptr<ContextState> Contexts::create() {
  const auto state = std::make_shared<ContextState>(mail_->new_id());
  const std::scoped_lock lock(mutex_);
  entries_[state->id()].state = state;
  return state;
}

std::shared_ptr<ContextState> Contexts::enter(Id id, WorkerId caller) {
  if (id == 0) return nullptr;
  const WorkerId creator = maker_of(id);
  const std::scoped_lock lock(mutex_);
  if (const auto found = entries_.find(id); found != entries_.end()) return found->second.state;
  if (creator == mail_->self() || !mail_->is_live(creator)) return nullptr;
  if (caller != creator) mail_->send(creator, EnterContext{id, mail_->self()});
  return entries_[id].state = std::make_shared<ContextState>(id);
}

std::shared_ptr<ContextState> Contexts::find(Id id) const {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(id);
  return found == entries_.end() ? nullptr : found->second.state;
}

void Contexts::note_member(Id id, WorkerId worker) {
  if (maker_of(id) != mail_->self() || worker == mail_->self()) return;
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
  for (const WorkerId member : entry.mapped().members) mail_->send(member, EndContext{id});
  entry.mapped().state->end();
}

void Contexts::end_lost() {
  std::vector<Id> orphans;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [id, entry] : entries_) {
      if (!mail_->is_live(maker_of(id))) orphans.push_back(id);
    }
  }
  for (const Id id : orphans) end(id);
}

int64_t Contexts::count() const {
  const std::scoped_lock lock(mutex_);
  return std::ssize(entries_);
}

}  // namespace troupe::rpc
