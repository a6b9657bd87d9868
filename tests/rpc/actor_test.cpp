#include <atomic>
#include <csignal>
#include <thread>

#include "troupe/actors/caf.hpp"
#include "workers.hpp"

namespace troupe::test {
namespace {

using Actors = Workers;

struct Note {
  float number = 0;
  Tensor x;
  std::string padding;
  TROUPE_MESSAGE("test.note", number, x, padding)
};

struct Order {
  std::string what;
  Tensor x;
  rpc::Ref<Tensor> ref;
  std::optional<rpc::ActorHandle> other;
  TROUPE_MESSAGE("test.order", what, x, ref, other)
};

struct Plain {
  int unused = 0;
  TROUPE_MESSAGE("test.plain", unused)
};

struct Unregistered {
  int unused = 0;
  TROUPE_MESSAGE("test.unregistered", unused)
};

class Clerk : public rpc::Actor {
 public:
  Clerk(caf::actor_config& config, double scale)
      : Actor(config), weight_(full({}, scale).requires_grad_()) {
    if (scale < 0) throw std::invalid_argument("the scale is negative");
  }

  caf::behavior make_behavior() override {
    return handlers([this](const Note& note) { return notes_.emplace_back(note); },
                    [this](const Order& order) { return rpc::Future<rpc::Value>(obey(order)); });
  }

 private:
  rpc::AnyFuture obey(const Order& order) {
    const std::map<std::string, std::function<rpc::AnyFuture()>> orders{
        {"list", [&] { return rpc::ready(notes_); }},
        {"throw", [&]() -> rpc::AnyFuture { throw std::runtime_error("I would rather not"); }},
        {"quit", [&] { return rpc::outcome_of([this] { quit(); }); }},
        {"block", [&] { return rpc::outcome_of([] { rpc::call<gate_is_open>(0); }); }},
        {"stall", [&] { return rpc::outcome_of(await_gate); }},
        {"fetch", [&] { return order.ref.fetch_async(); }},
        {"gradient", [&] { return rpc::ready(rpc::Context::current().gradient(weight_)); }},
        {"wait",
         [&] { return then(rpc::call_async<await_gate>(0), [this] { return notes_.size(); }); }},
        {"scale",
         [&] {
           return then(rpc::call_async<sin>(3, order.x),
                       [this](const Tensor& y) { return y * weight_; });
         }},
        {"watch",
         [&] { return then(order.other->ended(), [](const std::string& why) { return why; }); }},
        {"meet", [&] { return meet(); }},
        {"learn", [&] { return learn(order.x); }},
    };
    return orders.at(order.what)();
  }

  /// Answers once there are two callers.
  rpc::Future<void> meet() {
    if (++met_ == 2) both_here_.set();
    return both_here_.future();
  }

  rpc::Future<Tensor> learn(const Tensor& x) {
    const rpc::Context context = rpc::Context::open();
    const rpc::UseContext use(context);
    const auto backward = then(rpc::call_async<mul>(2, x, weight_), [context](const Tensor& y) {
      return context.backward_async({sum(y)});
    });
    return then(backward, [this, context] { return context.gradient(weight_); });
  }

  Tensor weight_;
  std::vector<Note> notes_;
  int met_ = 0;
  rpc::Promise<void> both_here_;
};

struct Loner : Clerk {
  using Clerk::Clerk;
};

const AtStart register_actors([] {
  register_messages<Note, Order, Plain>();
  rpc::register_actor<Clerk, double>("Clerk");
  rpc::register_actor<Loner, double>("Loner", caf::detached);
});

rpc::ActorHandle hire(int rank, const std::string& name = "") {
  return rpc::spawn<Clerk>(rank, name, 2.0).wait();
}

TEST_ON_EVERY_WORKER(Actors, MessagesArriveInOrderAndBitForBit) {
  hire(neighbour(), "clerk");
  const rpc::ActorHandle clerk = rpc::find_actor(neighbour(), "clerk").wait();
  const std::vector<uint32_t> patterns{0x7FC12345, 0x7F800000, 0xFF800000, 0x80000000, 1};
  const Tensor x = zeros({2});
  for (int i = 0; i < 200; ++i) {
    // Long messages take another way to a neighbour than short ones do.
    clerk.send(Note{std::bit_cast<float>(patterns[i % 5]), x, std::string(i % 3 * 5000, ' ')});
    x += 1;
  }
  const auto notes = clerk.ask<std::vector<Note>>(Order{"list"}).wait();
  ASSERT_EQ(notes.size(), 200);
  for (int i = 0; i < 200; ++i) {
    EXPECT_EQ(std::bit_cast<uint32_t>(notes[i].number), patterns[i % 5]);
    EXPECT_TRUE(same_bits(notes[i].x, full({2}, i)));
  }
  EXPECT_TRUE(same_bits(clerk.ask<Tensor>(Order{.what = "fetch", .ref = rpc::share(x)}).wait(), x));
}

TEST_F(Actors, MistakesAreNamedAndTheActorLivesOn) {
  const rpc::ActorHandle clerk = hire(1, "clerk");
  EXPECT_ERROR(hire(1, "clerk"), InputError, "an actor called 'clerk' already");
  EXPECT_ERROR(rpc::spawn<Clerk>(1, "", -1).wait(), std::invalid_argument, "the scale is negative");
  EXPECT_ERROR(rpc::find_actor(2, "clerk").wait(), InputError, "no actor called 'clerk'");
  EXPECT_ERROR(clerk.send(Unregistered{}), InputError, "'test.unregistered'");
  EXPECT_ERROR(clerk.ask(Plain{}).wait(), TypeError, "no handler for the message 'test.plain'");
  EXPECT_ERROR(clerk.ask(Order{"throw"}).wait(), rpc::RemoteError, "I would rather not");
  EXPECT_ERROR(clerk.ask(Order{"block"}).wait(), Error, "must not block");
  EXPECT_EQ(clerk.ask<Note>(Note{5}).wait().number, 5);
  rpc::spawn<Loner>(1, "", 1).wait().ask(Order{"block"}).wait();
}

TEST_F(Actors, HandlersThatWaitHoldUpNeitherTheSchedulerNorTheirActor) {
  std::vector<rpc::ActorHandle> clerks;
  std::vector<rpc::Future<int>> waiting;
  waiting.reserve(10);
  for (int i = 0; i < 10; ++i)
    waiting.push_back(clerks.emplace_back(hire(1)).ask<int>(Order{"wait"}));
  for (const rpc::ActorHandle& clerk : clerks) clerk.ask(Note{}).wait();
  open_gate();
  EXPECT_THAT(rpc::wait_all(waiting), testing::Each(1));
}

TEST_F(Actors, TheContextRidesOnMessagesAndContinuations) {
  const rpc::ActorHandle clerk = hire(1);
  const Tensor x = randn({3}).requires_grad_();
  {
    const rpc::ContextScope context;
    context.backward({sum(clerk.ask<Tensor>(Order{"scale", x}).wait())});
    EXPECT_TRUE(close(context.gradient(x), 2 * cos(x)));
    EXPECT_TRUE(close(clerk.ask<Tensor>(Order{"gradient"}).wait(), sum(sin(x))));
  }
  EXPECT_TRUE(close(clerk.ask<Tensor>(Order{"learn", x}).wait(), sum(x)));
  EXPECT_TRUE(all_is_released());
}

TEST_F(Actors, MonitorsLearnWhyAnActorEnded) {
  const auto reason_after = [](int rank, const auto& act) {
    const rpc::ActorHandle clerk = hire(rank);
    const rpc::Future<std::string> reason = clerk.ended();
    act(clerk);
    return reason.wait();
  };
  EXPECT_EQ(reason_after(1, [](const auto& clerk) { clerk.send(Order{"quit"}); }), "it quit");
  EXPECT_EQ(reason_after(0, [](const auto& clerk) { clerk.stop(); }), "it was stopped");
  EXPECT_EQ(reason_after(1, [](const auto& clerk) { clerk.send(Order{"throw"}); }),
            "I would rather not");

  const rpc::ActorHandle doomed = hire(2);
  const auto watched = hire(1).ask<std::string>(Order{.what = "watch", .other = doomed});
  hire(3).ended();  // It never ends, and `join` does not wait for that.
  strike(2, SIGKILL);
  EXPECT_THAT(watched.wait(), HasSubstr("worker2 is lost"));
}

TEST_F(Actors, AnActorThatEndsFailsThoseWhoWaitForIt) {
  const rpc::ActorHandle clerk = hire(1, "clerk");
  const rpc::Future<void> waiting = clerk.ask(Order{"wait"});
  clerk.stop();
  clerk.ended().wait();
  EXPECT_ERROR(clerk.ask(Note{}).wait(), Error, "'clerk'");
  open_gate();
  EXPECT_THROW(waiting.wait(), Error);
}

TEST_F(Actors, ALargeMessageThatIsAnsweredLaterMakesRoomForTheNext) {
  const rpc::ActorHandle clerk = hire(1);
  const Order order{"meet", zeros({40 << 20}, DType::u8)};
  const rpc::Future<void> first = clerk.ask(order);
  clerk.ask(order).wait();
  EXPECT_NO_THROW(first.wait());
}

TEST_F(Actors, ASlowActorHoldsBackAFastSender) {
  const rpc::ActorHandle slow = rpc::spawn<Loner>(0, "", 1).wait();
  const Tensor x = ones({4 << 20}, DType::u8);
  const std::vector<pid_t> processes = worker_processes();
  std::atomic<int> sent = 0;
  std::jthread sender([&] {
    for (; sent < 100; ++sent) slow.send(Order{"stall", x});
  });
  ASSERT_TRUE(eventually([&] { return sent >= 7; }));
  await_all_asleep(processes);
  EXPECT_EQ(sent, 7);
  open_gate();
  sender.join();
  EXPECT_LE(peak_tensor_memory(), 52 << 20);
}

}  // namespace
}  // namespace troupe::test
