#pragma once

// Actors for the tests that run in a simulation, and the means to run them.

#include <set>

#include "troupe/actors/caf.hpp"
#include "troupe/testing/simulation.hpp"
#include "workers.hpp"

namespace troupe::test {

/// Has a `Puppet` run a function of the test's, which a simulation's workers can all reach.
struct Act {
  int script = 0;
  Tensor x;
  TROUPE_MESSAGE("test.act", script, x)
};

class Puppet : public rpc::Actor {
 public:
  using Script = std::function<rpc::AnyFuture(Puppet&, const Tensor&)>;

  /// The constructor runs the script `first`, if there is one.
  Puppet(caf::actor_config& config, int first);
  caf::behavior make_behavior() override;

  using Actor::link_with, Actor::restart_count, Actor::run_after, Actor::run_every,
      Actor::save_state, Actor::saved_state, Actor::spawn_child, Actor::stream_to, Actor::then;

  int64_t count = saved_state<int64_t>().value_or(0);
};

/// Has a thread of its own, and so may block.
struct BlockingPuppet : Puppet {
  using Puppet::Puppet;
};

inline constexpr int no_script = -1;
int add_script(Puppet::Script script);

/// `script` takes the puppet, and perhaps the message's tensor.
template <class F>
Act act(F script, const Tensor& x = {}) {
  return {add_script([script](Puppet& self, [[maybe_unused]] const Tensor& given) {
            return rpc::outcome_of([&] {
              if constexpr (std::is_invocable_v<F, Puppet&>) {
                return script(self);
              } else {
                return script(self, given);
              }
            });
          }),
          x};
}

Act no_op();
Act increment();  ///< Answers with the new count.
Act crash();
Act where();  ///< Answers with the worker's rank.
/// For a `BlockingPuppet`.
Act sleep_for(rpc::Duration time, const Tensor& x = {});

template <class A = Puppet>
rpc::ActorHandle puppet_on(int rank, const std::string& name = "") {
  return rpc::spawn<A>(rank, name, no_script).wait();
}

template <class A = Puppet>
rpc::Child puppet(const std::string& name, int first = no_script) {
  return rpc::child<A>(name, first);
}

class Simulated : public testing::Test {
 protected:
  /// Runs `work` on rank 0, for a few seeds unless `seeds` is 1. `join` must report no failure,
  /// unless `expected_failure` is part of one.
  void simulate(const std::function<void()>& work, int seeds = 5);

  /// The names of all actors on all running workers.
  std::multiset<std::string> actor_names() const;
  ActorStatus status_of(const std::string& name) const;

  SimulationOptions options_{.workers = 4};
  std::string expected_failure_;
  std::optional<Simulation> simulation_;
  SimulationResult result_;
};

inline void pass(rpc::Duration time) { rpc::timer(time).wait(); }

}  // namespace troupe::test
