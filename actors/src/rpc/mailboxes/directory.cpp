#include "rpc/mailboxes/directory.hpp"

#include <set>

#include "rpc/calls/calling.hpp"
#include "rpc/calls/functions.hpp"
#include "rpc/mailboxes/mailboxes.hpp"

namespace troupe::rpc {

struct Directory::Entry {
  std::string name, key;
  std::optional<WorkerId> host, loaded;
  std::optional<MailboxAddress> address;  ///< The host's, once the mailbox is open there.
  int generation = 0, starts = 0;
  Value saved;
  Promise<MailboxAddress> moved;
  Promise<Ending> ending;
  Activity::Token move;  ///< From the loss of its host until it has another, for `join` to wait.
  bool is_released = false;
};

std::vector<Directory::Registration> Directory::reserve(const std::vector<std::string>& names) {
  const std::scoped_lock lock(mutex_);
  for (std::set<std::string_view> seen; const std::string& name : names) {
    if (!seen.insert(name).second) throw InputError("supervise: two actors are called '{}'", name);
    if (entries_.contains(name) || runtime_->mailboxes->find(name))
      throw InputError("supervise: there is an actor called '{}' already", name);
  }
  std::vector<Registration> registrations;
  registrations.reserve(names.size());
  for (const std::string& name : names) {
    registrations.push_back(entries_[name] = std::make_shared<Entry>(
                                Entry{name, supervised_key(runtime_->mail.new_id())}));
  }
  return registrations;
}

void Directory::release(const Registration& actor, const Ending& ending) {
  std::unique_lock lock(mutex_);
  if (std::exchange(actor->is_released, true)) return;
  runtime_->mailboxes->remember(actor->name, ending);
  entries_.erase(actor->name);
  set_load(*actor, std::nullopt);
  const Value saved = std::exchange(actor->saved, {});
  const Activity::Token move = std::move(actor->move);
  lock.unlock();

  // Nothing changes a released entry.
  if (actor->host) {
    request(*runtime_, *actor->host, {"troupe.mailbox.close", {actor->key, ending.reason}},
            {.is_internal = true});
  }
  actor->moved.fail(
      std::make_exception_ptr(InputError(runtime_->mailboxes->describe_absence(actor->name))));
  actor->ending.set(ending);
}

bool Directory::is_released(const Registration& actor) const {
  const std::scoped_lock lock(mutex_);
  return actor->is_released;
}

std::optional<WorkerId> Directory::host_of(const Registration& actor) const {
  const std::scoped_lock lock(mutex_);
  return actor->host && runtime_->mail.is_live(*actor->host) ? actor->host : std::nullopt;
}

int Directory::load_of(WorkerId worker) const {
  const std::scoped_lock lock(mutex_);
  const auto found = loads_.find(worker);
  return found == loads_.end() ? 0 : found->second;
}

void Directory::set_load(Entry& entry, std::optional<WorkerId> worker) {
  if (entry.loaded && --loads_[*entry.loaded] == 0) loads_.erase(*entry.loaded);
  entry.loaded = worker;
  if (worker) ++loads_[*worker];
}

AnyFuture Directory::vacate(const Registration& actor, WorkerId host, bool counts_as_load) {
  std::unique_lock lock(mutex_);
  if (actor->is_released) return AnyFuture::ready();
  actor->host = host;
  const Activity::Token move = std::move(actor->move);
  set_load(*actor, counts_as_load ? std::optional(host) : std::nullopt);
  const int generation = ++actor->generation;
  lock.unlock();

  const WorkerId home = runtime_->mail.self();
  const ActorHandle handle{rank_of(home), actor->name, true};
  const AnyFuture vacant =
      request(*runtime_, host, {"troupe.mailbox.vacate", {actor->key, handle, home, generation}},
              {.is_internal = true});
  vacant.observe([this, actor, host](const AnyFuture& done) {
    if (!done.has_failed()) publish(*actor, host);
  });
  return vacant;
}

void Directory::publish(Entry& entry, WorkerId host) {
  const MailboxAddress address{host, entry.key};
  std::unique_lock lock(mutex_);
  if (entry.is_released || entry.host != host || entry.address == address) return;
  entry.address = address;
  const Promise<MailboxAddress> moved = std::exchange(entry.moved, {});
  lock.unlock();
  moved.set(address);
}

ActorStart Directory::next_start(const Registration& actor) {
  const std::scoped_lock lock(mutex_);
  return {.mailbox = actor->key,
          .generation = actor->generation,
          .restarts = actor->starts++,
          .saved = actor->saved};
}

bool Directory::contains(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  return entries_.contains(name);
}

Future<MailboxAddress> Directory::locate(const std::string& name,
                                         const std::optional<MailboxAddress>& known) {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(name);
  if (found == entries_.end()) throw InputError(runtime_->mailboxes->describe_absence(name));
  const Entry& entry = *found->second;
  return entry.address && entry.address != known ? ready(*entry.address) : entry.moved.future();
}

std::optional<Future<Ending>> Directory::ending_of(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(name);
  return found == entries_.end() ? std::nullopt : std::optional(found->second->ending.future());
}

void Directory::save(const std::string& name, const std::string& key, int restarts, Value state) {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(name);
  if (found == entries_.end()) return;
  if (Entry& entry = *found->second; entry.key == key && entry.starts == restarts + 1)
    std::swap(entry.saved, state);
}

void Directory::on_change(const Worker& worker) {
  if (worker.is_live()) return;
  const std::scoped_lock lock(mutex_);
  for (const auto& [name, actor] : entries_) {
    if (actor->host == id_of(worker)) actor->move = runtime_->activity->begin();
  }
}

void Directory::on_stop() {
  std::unique_lock lock(mutex_);
  const auto all = entries_;
  lock.unlock();
  for (const auto& [name, actor] : all) release(actor, {"RPC has ended on its worker", true});
}

void add_directory_functions() {
  add_agent_function("actor.locate",
                     [](const std::string& name, const std::optional<MailboxAddress>& known) {
                       return runtime()->directory->locate(name, known);
                     });
  add_agent_function("actor.save", [](const std::string& name, const std::string& key, int restarts,
                                      const Value& state) {
    runtime()->directory->save(name, key, restarts, state);
  });
  add_agent_function("mailbox.vacate", [](const std::string& key, const ActorHandle& actor,
                                          WorkerId home, int generation) {
    return runtime()->mailboxes->open(key, actor, home)->vacate(generation);
  });
  add_agent_function("mailbox.close", [](const std::string& key, const std::string& reason) {
    runtime()->mailboxes->close(key, reason);
  });
}

}  // namespace troupe::rpc
