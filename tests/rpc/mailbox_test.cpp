// That the parts are CAF actors in fact: when one is kept from running, what is meant for it lies
// in its mailbox.

#include <future>
#include <latch>

#include "node/actor_system.hpp"
#include "rpc/worker/process.hpp"
#include "troupe/pipeline/pipe.hpp"
#include "workers.hpp"

namespace troupe::test {
namespace {

using Mailboxes = Workers;

caf::scheduled_actor& inside(const caf::actor& actor) {
  return dynamic_cast<caf::scheduled_actor&>(*caf::actor_cast<caf::abstract_actor*>(actor));
}

/// The live actors that CAF knows as `kind`.
std::vector<caf::actor> actors_of(const Exchange& exchange, std::string_view kind) {
  std::vector<caf::actor> found;
  for (const auto& [name, actor] : exchange.enrolled()) {
    const auto* local =
        dynamic_cast<caf::local_actor*>(caf::actor_cast<caf::abstract_actor*>(actor));
    if (local->name() == kind && !local->getf(caf::abstract_actor::is_terminated_flag))
      found.push_back(actor);
  }
  return found;
}

/// Only while they cannot run.
size_t waiting_for(const std::vector<caf::actor>& actors) {
  size_t count = 0;
  for (const caf::actor& actor : actors) {
    if (auto& mailbox = inside(actor).mailbox(); !mailbox.blocked()) count += mailbox.size();
  }
  return count;
}

/// Occupies `threads` threads, through `start`, for as long as it lasts.
class Stall {
 public:
  Stall(int threads, const std::function<void(std::function<void()>)>& start) {
    const auto arrived = std::make_shared<std::latch>(threads);
    for (int i = 0; i < threads; ++i) {
      start([arrived, release = release_] {
        arrived->count_down();
        release.wait();
      });
    }
    arrived->wait();
  }
  Stall(const Stall&) = delete;
  Stall& operator=(const Stall&) = delete;
  ~Stall() { release_.complete(); }

 private:
  Event release_;
};

TEST(PipeMailboxes, MicrobatchesAndGradientsPassThroughThePartitions) {
  Cluster cluster({.stages = 3, .in_process = true});
  Exchange& exchange = cluster.node().exchange();
  Pipe pipe(cluster, "head", {.microbatches = 2, .loss = "mse"});
  const std::vector<caf::actor> partitions = actors_of(exchange, "troupe.partition");
  EXPECT_EQ(partitions.size(), 3);
  EXPECT_EQ(actors_of(exchange, "troupe.stage").size(), 3);
  EXPECT_GE(actors_of(exchange, "troupe.stream").size(), 3);
  EXPECT_EQ(actors_of(exchange, "troupe.endpoint").size(), 1);

  std::mutex mutex;
  std::vector<std::pair<std::string, std::function<void()>>> held;
  exchange.intercept([&](std::string_view type, std::function<void()> deliver) {
    const std::scoped_lock lock(mutex);
    held.emplace_back(type, std::move(deliver));
  });
  auto step = std::async([&] { return pipe.train_step(randn({4, 4}), randn({4, 2})); });

  std::map<std::string, int> arrivals;
  while (step.wait_for(1ms) != std::future_status::ready) {
    const Stall scheduler(2, [&](const std::function<void()>& job) {
      exchange.system().spawn([](const std::function<void()>& run) { run(); }, job);
    });
    const std::scoped_lock lock(mutex);
    for (const auto& [type, deliver] : std::exchange(held, {})) {
      const size_t before = waiting_for(partitions);
      deliver();
      arrivals[type] += waiting_for(partitions) > before ? 1 : 0;
    }
  }
  exchange.intercept(nullptr);
  EXPECT_TRUE(step.get().applied);
  EXPECT_GE(arrivals["pipeline.activations"], 2 * 4)
      << "each microbatch's three inputs and its target";
  EXPECT_GE(arrivals["pipeline.gradients"], 2 * 2) << "each microbatch, over two cuts";
}

TEST(StreamMailboxes, WaitEventsPassThroughThem) {
  Node node;
  const StreamPtr stream = node.new_stream();
  const std::vector<caf::actor> actors = actors_of(node.exchange(), "troupe.stream");
  ASSERT_EQ(actors.size(), 1);
  const Event event;
  {
    const Stall busy(1, [&](const std::function<void()>& job) { stream->enqueue(job); });
    const size_t before = waiting_for(actors);
    stream->wait(event);
    EXPECT_EQ(waiting_for(actors), before + 1);
  }
  const Event after = stream->record();
  EXPECT_FALSE(after.is_complete());
  event.complete();
  after.wait();
}

TEST_F(Mailboxes, CallsPassThroughTheEndpointAndTheAgent) {
  const Exchange& exchange = rpc::WorkerProcess::current()->node().exchange();
  std::vector<rpc::Future<Tensor>> calls;
  {
    const Stall network(1, [&](const std::function<void()>& job) {
      actors::network_loop(exchange.system()).post(job);
    });
    for (const auto& [kind, callee] :
         {std::pair("troupe.endpoint", 1), std::pair("troupe.agent", 0)}) {
      const std::vector<caf::actor> actors = actors_of(exchange, kind);
      ASSERT_EQ(actors.size(), 1);
      const size_t before = waiting_for(actors);
      calls.push_back(rpc::call_async<neg>(callee, ones({})));
      EXPECT_GT(waiting_for(actors), before) << kind;
    }
  }
  for (const Tensor& result : rpc::wait_all(calls)) EXPECT_EQ(result.item(), -1);
}

}  // namespace
}  // namespace troupe::test
