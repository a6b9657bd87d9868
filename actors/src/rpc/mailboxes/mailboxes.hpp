#pragma once

#include <deque>
#include <map>
#include <mutex>

#include "rpc/mailboxes/mailbox.hpp"

namespace troupe::rpc {

/// This worker's mailboxes by key, and why the latest of its actors have ended. Any thread may call
/// it.
class Mailboxes final : public Observer {
 public:
  static constexpr size_t most_endings = 10'000;

  explicit Mailboxes(Runtime& runtime) : runtime_(&runtime) {}

  /// Null if there is none.
  std::shared_ptr<Mailbox> find(std::string_view key) const;
  /// Throws an `InputError` if the name is taken.
  std::shared_ptr<Mailbox> open(const std::string& name);
  /// For a supervised actor: opens the mailbox, unless it is open. It lasts until `close`, or until
  /// `home`, its supervisor's worker, is gone.
  std::shared_ptr<Mailbox> open(const std::string& key, const ActorHandle& actor, WorkerId home);
  void close(const std::string& key, const std::string& reason);
  /// For an instance that has ended, before anybody hears of that: frees a plain actor's name.
  void retire(Mailbox& mailbox, const Ending& ending);

  void remember(const std::string& name, const Ending& ending);
  std::optional<Ending> last_ending(const std::string& name) const;
  /// "there is no actor called ...", with the reason if it has ended.
  std::string describe_absence(const std::string& name) const;

  std::vector<std::shared_ptr<Mailbox>> all() const;
  /// The number of actors, and the statuses of up to `most`.
  std::pair<int64_t, std::vector<ActorStatus>> statuses(size_t most) const;

  /// For the agent.
  void deliver(Deliver message);

  void on_change(const Worker& worker) override;
  void on_stop() override;

 private:
  struct Remembered {
    Ending ending;
    int count = 0;  ///< How often the name occurs in `ended_`.
  };

  void remember_locked(const std::string& name, const Ending& ending);

  Runtime* runtime_;
  mutable std::mutex mutex_;
  std::map<std::string_view, std::shared_ptr<Mailbox>> mailboxes_;  // Each holds its own key.
  std::map<std::string, WorkerId> homes_;                           // Of the supervised ones.
  std::map<std::string, Remembered> endings_;
  std::deque<std::string> ended_;
};

}  // namespace troupe::rpc
