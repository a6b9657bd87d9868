#include "rpc/state/objects.hpp"

namespace troupe::rpc {

void Objects::update(Id object, const std::function<void(Entry&)>& change) {
  std::unique_lock lock(mutex_);
  const auto [place, is_new] = entries_.try_emplace(object);
  Entry& entry = place->second;
  change(entry);
  if (entry.is_named && entry.holders.empty()) {
    Entry freed = std::move(entries_.extract(place).mapped());
    lock.unlock();
    discard(std::move(freed));
  } else if (is_new && !entry.is_named) {
    lock.unlock();
    hooks_.ask_maker(object);
  }
}

void Objects::discard(Entry entry) const {
  if (!entry.is_begun) {
    entry.promise.fail(std::make_exception_ptr(
        NodeError("the object is gone: a worker that held it was lost while passing it on")));
  }
  AnyFuture object = entry.promise.future();
  entry = {};  // So that `object` is this thread's last pointer to the object.
  hooks_.dispose(std::move(object));
}

void Objects::add_hold(const Token& token, WorkerId holder) {
  update(token.object, [&](Entry& entry) {
    entry.is_named |= token.hold == token.object;
    if (entry.dropped_early.erase(token.hold) == 0 && hooks_.is_live(holder)) {
      entry.holders.emplace(token.hold, holder);
    }
  });
}

void Objects::drop_hold(const Token& token) {
  update(token.object, [&](Entry& entry) {
    if (entry.holders.erase(token.hold) == 0) entry.dropped_early.insert(token.hold);
  });
}

std::optional<AnyPromise> Objects::begin(Id object) {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(object);
  if (found == entries_.end()) return std::nullopt;
  found->second.is_begun = true;
  return found->second.promise;
}

AnyFuture Objects::find(Id object) {
  std::optional<AnyFuture> future;
  update(object, [&](const Entry& entry) { future = entry.promise.future(); });
  return *future;
}

void Objects::settle(Id object) {
  update(object, [](Entry& entry) {
    if (!std::exchange(entry.is_named, true)) entry.holders.clear();
  });
}

void Objects::lose(WorkerId worker, const std::string& cause) {
  std::vector<Id> objects;
  std::vector<AnyPromise> never_begun;
  {
    const std::scoped_lock lock(mutex_);
    for (auto& [object, entry] : entries_) {
      const auto is_theirs = [&](const auto& hold) { return hold.second == worker; };
      if (std::erase_if(entry.holders, is_theirs) > 0) objects.push_back(object);
      if (maker_of(object) == worker && !entry.is_begun) never_begun.push_back(entry.promise);
    }
  }
  for (const AnyPromise& promise : never_begun) {
    promise.fail(std::make_exception_ptr(NodeError("the object was never made: {}", cause)));
  }
  for (const Id object : objects) update(object, [](Entry&) {});
}

void Objects::clear() {
  std::map<Id, Entry> entries;  // Their destructors may drop further holds, so not under the lock.
  const std::scoped_lock lock(mutex_);
  entries.swap(entries_);
}

int64_t Objects::count() const {
  const std::scoped_lock lock(mutex_);
  return std::ssize(entries_);
}

void fail_object(const std::optional<AnyPromise>& object, const std::exception_ptr& error) {
  const AnyPromise promise = object.value_or(AnyPromise());
  promise.future().report_if_unheard("the making of a remote reference");
  promise.fail(error);
}

}  // namespace troupe::rpc
