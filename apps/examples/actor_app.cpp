// An actor of one's own. Each `Layer` lives on another worker, and passes its output on to the
// next. The autograd context rides on the messages, so one backward pass trains them all.
//
//     actor_app --world-size 3

#include "troupe/actors/caf.hpp"
#include "troupe/tensor/ops.hpp"

using namespace troupe;  // NOLINT(google-build-using-namespace)

namespace {

struct Forward {
  Tensor x;
  TROUPE_MESSAGE("forward", x)
};

struct Learn {
  float rate = 0;
  TROUPE_MESSAGE("learn", rate)
};

class Layer : public rpc::Actor {
 public:
  Layer(caf::actor_config& config, int64_t width, std::optional<rpc::ActorHandle> next)
      : Actor(config), weight_(zeros({width, width}).requires_grad_()), next_(std::move(next)) {}

  caf::behavior make_behavior() override {
    return handlers([this](const Forward& message) { return forward(message.x); },
                    [this](const Learn& message) { learn(message.rate); });
  }

 private:
  /// Answers with a future, so this actor is free for other messages while the next one works.
  rpc::Future<Tensor> forward(const Tensor& x) const {
    const Tensor y = x + tanh(linear(x, weight_));
    return next_ ? next_->ask<Tensor>(Forward{y}) : rpc::ready(y);
  }

  void learn(float rate) const {
    const NoGrad no_grad;
    weight_ -= rate * rpc::Context::current().gradient(weight_);
  }

  Tensor weight_;
  std::optional<rpc::ActorHandle> next_;
};

void drive() {
  constexpr int64_t width = 4;
  std::vector<rpc::ActorHandle> layers;  // From the last to the first.
  std::optional<rpc::ActorHandle> first;
  for (const rpc::Worker& worker : rpc::workers()) {
    first = layers.emplace_back(rpc::spawn<Layer>(worker, "layer", width, first).wait());
  }
  const rpc::Future<std::string> end = first->ended();

  for (int step = 0; step <= 100; ++step) {
    const Tensor x = 0.5 * randn({64, width});
    const rpc::ContextScope context;
    const Tensor loss = mse_loss(first->ask<Tensor>(Forward{x}).wait(), 1.5 * x);
    context.backward({loss});
    for (const rpc::ActorHandle& layer : layers) layer.ask(Learn{0.5F}).wait();
    if (step % 25 == 0) fmt::print("step {}: loss {:.6f}\n", step, loss.item());
  }

  rpc::find_actor(first->worker, "layer").wait().stop();
  fmt::print("the first layer has ended: {}\n", end.wait());
}

}  // namespace

int main(int argc, char** argv) {
  register_messages<Forward, Learn>();
  rpc::register_actor<Layer, int64_t, std::optional<rpc::ActorHandle>>("Layer");
  return rpc::run(argc, argv, [] {
    if (rpc::self().rank == 0) drive();
  });
}
