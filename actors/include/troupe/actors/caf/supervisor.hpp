#pragma once

// Supervision trees:
//
//     const rpc::Child learner = rpc::child<Learner>("learner").on({0});
//     const rpc::Child rollouts = rpc::child<Rollout>("rollout", learner.handle()).copies(8);
//     const rpc::ActorHandle app = rpc::supervise("app", {learner, rollouts}).wait();
//
// A supervisor restarts a child that fails, is killed, or is lost with its worker. A child that
// quits or is stopped has finished, and so has a supervisor whose children all have. The
// supervisors of a tree run on the worker that calls `supervise`, and their children on any.

#include <string>
#include <vector>

#include "troupe/actors/caf/actor_group.hpp"

namespace troupe::rpc {

enum class Restart : uint8_t {
  one_for_one,  ///< The child that has failed.
  one_for_all,  ///< All the children: the others are killed, and all start again in order.
};

struct SupervisorOptions {
  Restart restart = Restart::one_for_one;
  /// If a child needs more restarts than this `within` that time, the supervisor kills its children
  /// and fails, which is its own supervisor's to handle.
  int max_restarts = 5;
  Duration within = std::chrono::seconds(10);
  /// The first of those restarts is at once. The second waits `backoff`, and each further one
  /// twice as long as the last.
  Duration backoff = std::chrono::milliseconds(50);
  Duration max_backoff = std::chrono::seconds(5);
};

/// How a supervisor starts one child, or several alike. `child` and `supervisor` make these.
class Child {
 public:
  /// Prefers these ranks. A child starts on the worker that has the fewest supervised actors.
  Child on(std::vector<int> ranks) const;
  /// Allows only these ranks. If none is up within `Options::startup`, the supervisor fails.
  Child only_on(std::vector<int> ranks) const;
  /// So many children, called NAME-0, NAME-1 and so on.
  Child copies(int count) const;

  /// These may be given to other children. Once `supervise` has been called, messages wait for the
  /// start.
  ActorHandle handle() const;
  ActorGroup group() const;

  /// Troupe's own.
  struct Spec {
    std::string name;
    std::string type;  ///< Empty for a supervisor.
    List arguments;
    std::vector<int> ranks;
    bool needs_those_ranks = false;
    std::optional<int> copies;
    std::vector<Child> children;
    SupervisorOptions options;
    int home = self().rank;  ///< Where the tree is to start.
  };

  explicit Child(Spec spec);
  const Spec& spec() const { return *spec_; }

 private:
  std::shared_ptr<const Spec> spec_;
};

namespace detail {
Child actor_child(const std::string& name, const std::string& type, const List& arguments);
}

/// An actor of a registered class. Each start gets the arguments as they are now.
template <std::derived_from<Actor> A, class... Args>
  requires std::constructible_from<A, caf::actor_config&, const Args&...>
Child child(const std::string& name, const Args&... given) {
  return detail::actor_child(name, detail::actor_type<A>(), {Value(given)...});
}

/// A supervisor within a tree.
Child supervisor(const std::string& name, std::vector<Child> children,
                 const SupervisorOptions& options = {});

/// Starts a tree on this worker, with its children in order. The future is ready once all have
/// started, and fails if the supervisor gives up first. All the tree's names must be free on this
/// worker, or this throws an `InputError`. Stopping the supervisor stops the children, last first.
///
/// Called by an actor, the tree ends with that actor, and the actor fails if the tree gives up.
Future<ActorHandle> supervise(const std::string& name, std::vector<Child> children,
                              const SupervisorOptions& options = {});

}  // namespace troupe::rpc
