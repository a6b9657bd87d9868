// Random histories of an actor app under faults. A failure prints the seed that replays it.

#include <random>

#include "simulated.hpp"

namespace troupe::test {
namespace {

int64_t setting_or(const char* variable, int64_t fallback) {
  const char* text = std::getenv(variable);
  return text == nullptr ? fallback : std::stoll(text);
}

/// Two levels of supervisors, whose actors have children, links and trees of their own, and send
/// each other messages, while rank 0 asks them things in every way that there is.
class History {
 public:
  History(Simulation& simulation, uint64_t seed) : simulation_(&simulation), random_(seed) {}

  void run(rpc::Duration length) {
    const rpc::ActorHandle root = start_tree();
    const rpc::ActorPool pool(actors_);
    for (int step = 0; step < 25; ++step, pass(length / 25)) take_step(pool);
    pass(30s);  // Silent links are noticed, and back-offs end.

    for (const rpc::AnyFuture& future : futures_)
      ASSERT_TRUE(future.is_ready()) << "a future is unanswered";
    for (const rpc::Future<void>& future : insistent_) EXPECT_NO_THROW(future.wait());
    EXPECT_NO_THROW(actors_.gather(no_op()).wait()) << "every handle is valid";
    pass(100ms);
    expect_one_whole_tree();

    random_() % 2 == 0 ? root.stop() : root.kill();
    root.ended().wait();
    pass(1s);
    for (const WorkerReport& worker : simulation_->status())
      EXPECT_EQ(worker.actor_count, 0) << "an orphan on " << worker.name;
    for (const rpc::AnyFuture& future : futures_) future.error();
  }

 private:
  rpc::SupervisorOptions any_options(int max_restarts) {
    return {random_() % 2 == 0 ? rpc::Restart::one_for_one : rpc::Restart::one_for_all,
            max_restarts, 10s, 5ms, 100ms};
  }

  rpc::ActorHandle start_tree() {
    const int adopt = act([this](Puppet& self) {
                        track(self.spawn_child<Puppet>(any_rank(), "", no_script));
                      }).script;
    const rpc::Child inner = puppet("inner", adopt).copies(2);
    const rpc::Child outer = puppet<BlockingPuppet>("outer").copies(2);
    for (const rpc::Child& child : {inner, outer})
      std::ranges::copy(child.group().members, std::back_inserter(actors_.members));
    return rpc::supervise(
               "root",
               {rpc::supervisor("middle", {inner}, any_options(static_cast<int>(random_() % 3))),
                outer},
               any_options(1000))
        .wait();
  }

  int any_rank() { return static_cast<int>(random_() % rpc::workers().size()); }
  const rpc::ActorHandle& any_actor() { return actors_[random_() % actors_.size()]; }
  Tensor any_tensor() { return zeros({random_() % 4 == 0 ? 70 << 10 : 8 << 10}, DType::u8); }

  template <class T>
  rpc::Future<T> track(const rpc::Future<T>& future) {
    future.on_ready([](const rpc::AnyFuture&) {});
    futures_.push_back(future);
    return future;
  }

  void take_step(const rpc::ActorPool& pool) {
    const rpc::ActorHandle actor = any_actor();
    const rpc::ActorHandle other = any_actor();
    const Act load{no_op().script, any_tensor()};
    const std::vector<std::function<void()>> steps{
        [&] { track(actor.ask(increment())); },
        [&] { insistent_.push_back(track(actor.ask(load, {.retries = 1000}))); },
        [&] { insistent_.push_back(track(actors_.gather(load, {.retries = 1000}))); },
        [&] { track(pool.ask(load)); },
        [&] { track(actor.ask(load)).cancel(); },
        [&] { track(actor.ask(act([=, this](Puppet&) { return track(other.ask(load)); }))); },
        [&] {
          track(actor.ask(
              act([this](Puppet& self) { return track(self.save_state(++self.count)); })));
        },
        [&] {
          track(actor.ask(act([=, this](Puppet& self) { return track(self.link_with(other)); })));
        },
        [&] {
          track(actor.ask(act([this](Puppet& self) {
            ++trees_;
            track(rpc::supervise(fmt::format("own{}", trees_),
                                 {puppet(fmt::format("leaf{}", trees_))}, {.max_restarts = 1000}));
            return track(self.run_after(20ms, [] {}));
          })));
        },
        [&] {
          actor.send(act([=](Puppet&) {
            for (int i = 0; i < 8; ++i) other.send(load);
          }));
        },
        [&] { actor.send(crash()); },
        [&] { actor.kill(); },
    };
    if (random_() % 60 == 0) track(rpc::add_worker());
    if (const int rank = any_rank(); rank != 0 && random_() % 60 == 0)
      track(rpc::remove_worker(rank));
    steps[random_() % steps.size()]();
  }

  void expect_one_whole_tree() const {
    std::multimap<std::string, ActorStatus> all;
    std::set<uint64_t> ids;
    for (const WorkerReport& worker : simulation_->status()) {
      for (const ActorStatus& actor : worker.actors) {
        all.emplace(actor.name, actor);
        ids.insert(actor.id);
      }
    }
    for (const auto& [name, actor] : all) {
      EXPECT_TRUE(name == "root" || ids.contains(actor.parent)) << name << " is an orphan";
      EXPECT_EQ(actor.state, "idle") << name;
    }
    for (const rpc::ActorHandle& actor : actors_.members)
      EXPECT_EQ(all.count(actor.name), 1) << actor.name;
  }

  Simulation* simulation_;
  std::mt19937_64 random_;
  rpc::ActorGroup actors_;
  std::vector<rpc::AnyFuture> futures_;
  std::vector<rpc::Future<void>> insistent_;  // They are retried, and so must succeed.
  int trees_ = 0;
};

struct ActorHistories : Simulated {
  void play(uint64_t seed) {
    std::mt19937_64 random(seed);
    const auto up_to = [&](int most) { return static_cast<int>(random() % (most + 1)); };
    const rpc::Duration length = up_to(1) == 0 ? 60ms : 1500ms;
    options_ = {.seed = seed,
                .workers = 2 + up_to(3),
                .faults = {up_to(4), up_to(4), up_to(3) / 3, up_to(3) / 3, length}};
    options_.worker_options.mailbox_bytes = 32 << 10;
    options_.worker_options.spill_folder = folder_.path();
    options_.worker_options.node.patience = up_to(1) == 0 ? 100ms : 2s;
    std::optional<History> history;
    simulate([&] { history.emplace(*simulation_, seed).run(length); }, 1);
  }

  TempDir folder_;
};

TEST_F(ActorHistories, LeaveNoFutureUnansweredAndNoOrphan) {
  const int64_t first = setting_or("TROUPE_TEST_SEED", 0);
  const int64_t count = setting_or("TROUPE_HISTORIES", 300);
  for (int64_t seed = first; seed < first + count && !HasFailure(); ++seed) play(seed);
}

TEST_F(ActorHistories, AreTheSameForTheSameSeed) {
  std::set<std::vector<std::string>> logs;
  for (const uint64_t seed : {1, 2, 3, 1, 2, 3}) {
    play(seed);
    logs.insert(result_.log);
  }
  EXPECT_EQ(logs.size(), 3);
}

}  // namespace
}  // namespace troupe::test
