#include "simulated.hpp"

#include <deque>

namespace troupe::test {
namespace {

std::deque<Puppet::Script> puppet_scripts;

const AtStart register_puppets([] {
  register_messages<Act>();
  rpc::register_actor<Puppet, int>("Puppet");
  rpc::register_actor<BlockingPuppet, int>("BlockingPuppet", caf::detached);
});

}  // namespace

Puppet::Puppet(caf::actor_config& config, int first) : Actor(config) {
  if (first != no_script) puppet_scripts.at(first)(*this, {});
}

caf::behavior Puppet::make_behavior() {
  return handlers([this](const Act& order) {
    return rpc::Future<rpc::Value>(puppet_scripts.at(order.script)(*this, order.x));
  });
}

int add_script(Puppet::Script script) {
  puppet_scripts.push_back(std::move(script));
  return static_cast<int>(puppet_scripts.size()) - 1;
}

Act no_op() {
  return act([](Puppet&) {});
}

Act increment() {
  return act([](Puppet& self) { return ++self.count; });
}

Act crash() {
  return act([](Puppet&) { throw Error("it has stumbled"); });
}

Act where() {
  return act([](Puppet&) { return rpc::self().rank; });
}

Act sleep_for(rpc::Duration time, const Tensor& x) {
  return act([time](Puppet&) { pass(time); }, x);
}

void Simulated::simulate(const std::function<void()>& work, int seeds) {
  for (int i = 0; i < seeds && !HasFailure(); ++i, ++options_.seed) {
    puppet_scripts.clear();
    result_ = simulation_.emplace(options_).run([&] {
      if (rpc::self().rank == 0) work();
    });
    if (expected_failure_.empty()) {
      EXPECT_THAT(result_.failures, testing::IsEmpty());
    } else {
      EXPECT_THAT(result_.failures, testing::ElementsAre(HasSubstr(expected_failure_)));
    }
    if (!HasFailure()) continue;
    fmt::print("with seed {}:\n", options_.seed);
    for (const std::string& line : result_.log) fmt::print("{}\n", line);
  }
}

std::multiset<std::string> Simulated::actor_names() const {
  std::multiset<std::string> names;
  for (const WorkerReport& worker : simulation_->status()) {
    for (const ActorStatus& actor : worker.actors) names.insert(actor.name);
  }
  return names;
}

ActorStatus Simulated::status_of(const std::string& name) const {
  for (const WorkerReport& worker : simulation_->status()) {
    for (const ActorStatus& actor : worker.actors) {
      if (actor.name == name) return actor;
    }
  }
  throw Error("there is no actor called '{}'", name);
}

}  // namespace troupe::test
