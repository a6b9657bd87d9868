// No failure vanishes, and no mistake makes a step do nothing.

#include <atomic>

#include "rpc/calls/runtime.hpp"
#include "troupe/actors/caf.hpp"
#include "workers.hpp"

namespace troupe::test {
namespace {

using Failures = Workers;

struct Trip {
  bool keeps_future = false;
  TROUPE_MESSAGE("test.trip", keeps_future)
};

class Stumbler : public rpc::Actor {
 public:
  using Actor::Actor;
  caf::behavior make_behavior() override {
    return handlers([this](const Trip& trip) {
      const rpc::Future<void> done =
          then(rpc::call_async<gate_is_open>(0), [](bool) { throw Error("it has tripped"); });
      return trip.keeps_future ? done : rpc::Future<void>(rpc::AnyFuture::ready());
    });
  }
};

int made_after_the_gate() {
  await_gate();
  return 1;
}

int twice(int number) { return 2 * number; }
Tensor new_parameter() { return ones({2}).requires_grad_(); }
Tensor loss_of_fetched(const rpc::Ref<Tensor>& parameter) {
  static const Tensor fetched = parameter.fetch();
  return sum(fetched);
}

std::atomic<int> slow_nodes_run = 0;
int count_of_slow_nodes() { return slow_nodes_run; }

bool has_heard_of_failure(rpc::Id context) {
  const auto state = rpc::runtime()->contexts.find(context);
  const std::scoped_lock lock(state->pass_mutex);
  return state->pass->abort.future().is_ready();
}

/// The first node of its backward pass opens the gate of rank 1, and lasts until this worker has
/// heard of a failure.
Tensor slow_chain(Tensor x) {
  const rpc::Id context = rpc::Context::current().id();
  for (int i = 0; i < 500; ++i) {
    x = autograd::record("slow", {x}, x.detach(), [context](const Tensor& grad, autograd::Needs) {
      if (slow_nodes_run++ == 0) {
        rpc::call<open_gate>(1);
        eventually([&] { return has_heard_of_failure(context); });
      }
      return autograd::Gradients{grad};
    });
  }
  return x;
}

Tensor slow_chain_after_the_gate(const Tensor& x) {
  await_gate();
  return rpc::call<slow_chain>(3, x);
}

Tensor failing_after_the_gate(const Tensor& x) {
  return autograd::record("failing", {x}, x.detach(),
                          [](const Tensor&, autograd::Needs) -> autograd::Gradients {
                            await_gate();
                            throw std::domain_error("no slope here");
                          });
}

const AtStart register_failures([] {
  register_messages<Trip>();
  rpc::register_actor<Stumbler>("Stumbler");
  rpc::register_function<made_after_the_gate>("made_after_the_gate");
  rpc::register_function<twice>("twice");
  rpc::register_function<new_parameter>("new_parameter");
  rpc::register_function<loss_of_fetched>("loss_of_fetched");
  rpc::register_function<count_of_slow_nodes>("count_of_slow_nodes");
  rpc::register_function<slow_chain>("slow_chain");
  rpc::register_function<slow_chain_after_the_gate>("slow_chain_after_the_gate");
  rpc::register_function<failing_after_the_gate>("failing_after_the_gate");
});

TEST_F(Failures, ContinuationThatThrowsEndsItsActorUnlessSomebodyHears) {
  const rpc::ActorHandle actor = rpc::spawn<Stumbler>(1, "").wait();
  const rpc::Future<std::string> reason = actor.ended();
  EXPECT_ERROR(actor.ask(Trip{.keeps_future = true}).wait(), Error, "it has tripped");
  actor.ask(Trip{}).wait();
  ASSERT_TRUE(reason.wait_for(20s));
  EXPECT_EQ(reason.wait(), "it has tripped");
}

TEST_F(Failures, ActorsReasonOutlivesIt) {
  const rpc::ActorHandle actor = rpc::spawn<Stumbler>(1, "stumbler").wait();
  actor.send(Trip{.keeps_future = true});
  actor.ended().wait();
  ASSERT_TRUE(eventually([&] {
    const auto found = rpc::find_actor(1, "stumbler");
    return found.wait_for(20s) && found.error();
  }));
  EXPECT_EQ(actor.ended().wait(), "it has tripped");
  EXPECT_ERROR(actor.ask(Trip{}).wait(), InputError, "it has tripped");

  rpc::spawn<Stumbler>(1, "stumbler").wait().stop();
  EXPECT_EQ(actor.ended().wait(), "it was stopped") << "the name is now its successor's";
}

TEST(Dropped, FailuresAreReportedOnceAndThoseThatWereHeardNever) {
  Process program("/proc/self/exe", {"worker", "careless", "--world-size", "2"});
  EXPECT_EQ(program.wait(), 0);
  const std::string err = program.err();
  EXPECT_THAT(err, testing::AllOf(HasSubstr("'in a call'"), HasSubstr("in a continuation"),
                                  HasSubstr("'in a reference'")));
  EXPECT_EQ(std::ranges::count(err, '\n'), 3) << err;
}

TEST_F(Failures, ReferenceThatIsNotMadeInTimeFailsAtEveryUse) {
  const rpc::Ref<int> late = rpc::remote<made_after_the_gate>({1, 20ms});
  const rpc::Future<int> fetched = late.fetch_async();
  EXPECT_TRUE(fetched.wait_for(20s));
  rpc::call<open_gate>(1);
  EXPECT_ERROR(fetched.wait(), rpc::TimeoutError, "'made_after_the_gate' on worker1 timed out");
  EXPECT_ERROR(late.call<twice>(), rpc::TimeoutError, "timed out");
  EXPECT_EQ(rpc::remote<twice>({1, 60s}, 2).fetch(), 4);
}

TEST_F(Failures, WorkersStopAtTheirNextNodeWhenOneThrows) {
  const Tensor x = ones({}).requires_grad_();
  const rpc::ContextScope context;
  // Both calls leave before either returns, so the two backward passes run side by side.
  const auto slow = rpc::call_async<slow_chain_after_the_gate>(2, x);
  const auto failing = rpc::call_async<failing_after_the_gate>(1, x);
  rpc::call<open_gate>(2);
  const Tensor loss = failing.wait() + slow.wait();
  EXPECT_ERROR(context.backward({loss}), std::domain_error, "no slope here");
  EXPECT_EQ(rpc::call<count_of_slow_nodes>(3), 1);
  EXPECT_ERROR(rpc::Optimizer({rpc::share(x)}, optim::SGD{}).step(context), Error, "are partial");
}

TEST_F(Failures, LocalOptimizerRefusesGradientsThatStayedInAContext) {
  const Tensor w = new_parameter();
  optim::Optimizer optimizer({w}, optim::SGD{.lr = 1});
  const rpc::ContextScope context;
  context.backward({sum(rpc::call<square>(1, w))});
  EXPECT_ERROR(optimizer.step(), Error, "rpc::Optimizer");
  const Tensor gradient = context.gradient(w);
  EXPECT_ERROR(optimizer.step(), Error, "rpc::Optimizer") << "a look at it changes nothing";
  w.set_grad(gradient);
  optimizer.step();
  EXPECT_TRUE(same_bits(w, -ones({2})));
}

TEST_F(Failures, OptimizerRefusesAStepWhoseGradientWentToAFetchedCopy) {
  const auto parameter = rpc::remote<new_parameter>(1);
  const auto other = rpc::remote<new_parameter>(3);
  const rpc::Optimizer optimizer({parameter, other}, optim::SGD{.lr = 1});
  const auto step = [&](const std::function<Tensor()>& loss) {
    const rpc::ContextScope context;
    context.backward({loss()});
    optimizer.step(context);
  };
  const Tensor copy = parameter.fetch();
  rpc::call<loss_of_fetched>(2, parameter);
  EXPECT_ERROR(step([&] { return sum(copy * other.fetch()); }), Error,
               "fetch it within the context");
  EXPECT_ERROR(step([&] { return rpc::call<loss_of_fetched>(2, parameter); }), Error,
               "fetch it within the context");
  EXPECT_ERROR(optimizer.step(rpc::Context::open()), Error, "no backward pass");
  step([&] { return sum(parameter.fetch() * copy.detach()); });
  EXPECT_TRUE(same_bits(parameter.fetch(), zeros({2})));
  EXPECT_TRUE(same_bits(other.fetch(), ones({2}))) << "a refused step changes nothing";
}

}  // namespace
}  // namespace troupe::test
