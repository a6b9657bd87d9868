#pragma once

#include <map>
#include <mutex>
#include <span>

#include "rpc/calls/runtime.hpp"
#include "rpc/protocol/actor_messages.hpp"

namespace troupe::rpc {

/// What outlasts the restarts of this worker's supervised actors, wherever they run: their names,
/// the places of their mailboxes, and their saved states. Any thread may call it.
class Directory final : public Observer {
 public:
  /// One supervised actor, until `release`. Only the directory looks inside.
  struct Entry;
  using Registration = std::shared_ptr<Entry>;

  explicit Directory(Runtime& runtime) : runtime_(&runtime) {}

  /// Takes all the names, or throws an `InputError` and takes none.
  std::vector<Registration> reserve(const std::vector<std::string>& names);
  /// Frees the name, closes the mailbox, and tells the actor's monitors.
  void release(const Registration& actor, const Ending& ending);
  bool is_released(const Registration& actor) const;

  /// The worker that has its mailbox, if that worker is live.
  std::optional<WorkerId> host_of(const Registration& actor) const;
  /// How many of the mailboxes are on that worker. Those of supervisors do not count.
  int load_of(WorkerId worker) const;
  /// Gives the actor a mailbox on `host`, in which no instance runs once the future is ready.
  AnyFuture vacate(const Registration& actor, WorkerId host, bool counts_as_load);
  /// For the start that follows.
  ActorStart next_start(const Registration& actor);

  // By name, for other workers.

  bool contains(const std::string& name) const;
  /// Ready once the mailbox is elsewhere than at `known`. Throws an `InputError`, or fails with
  /// one, if there is no such actor any more.
  Future<MailboxAddress> locate(const std::string& name,
                                const std::optional<MailboxAddress>& known);
  /// Empty if there is no such actor.
  std::optional<Future<Ending>> ending_of(const std::string& name) const;
  /// Ignored unless it comes from the latest start.
  void save(const std::string& name, const std::string& key, int restarts, Value state);

  void on_change(const Worker& worker) override;
  void on_stop() override;

 private:
  void set_load(Entry& entry, std::optional<WorkerId> worker);
  void publish(Entry& entry, WorkerId host);

  Runtime* runtime_;
  mutable std::mutex mutex_;
  std::map<std::string, Registration> entries_;
  std::map<WorkerId, int> loads_;
};

}  // namespace troupe::rpc
