// Reinforcement learning as an actor app. A learner improves a policy for CartPole by REINFORCE,
// on episodes that rollout actors play on the other workers. Kill any of those workers while it
// runs: its actors go on elsewhere, and the worker comes back.
//
//     cartpole --world-size 4

#include <cmath>
#include <cstdio>

#include <unistd.h>

#include "troupe/actors/caf.hpp"
#include "troupe/tensor/nn.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/optim.hpp"

using namespace troupe;  // NOLINT(google-build-using-namespace)

namespace {

constexpr int longest_episode = 500;
constexpr double solved = 475;  // The mean length of a hundred episodes.

/// The cart and pole of Barto, Sutton and Anderson, with the limits of Gymnasium's CartPole-v1.
struct CartPole {
  float x = 0, speed = 0, angle = 0, spin = 0;

  bool is_up() const { return std::abs(x) <= 2.4F && std::abs(angle) <= 0.2094F; }

  void push(bool to_the_right) {
    constexpr float gravity = 9.8F;
    constexpr float pole_share = 0.1F / 1.1F;  // Of the mass, which is 1.1 kg.
    constexpr float half_length = 0.5F;
    constexpr float tick = 0.02F;
    const float sine = std::sin(angle);
    const float cosine = std::cos(angle);
    const float thrust =
        (to_the_right ? 10.0F : -10.0F) / 1.1F + pole_share * half_length * spin * spin * sine;
    const float turn = (gravity * sine - cosine * thrust) /
                       (half_length * (4.0F / 3 - pole_share * cosine * cosine));
    *this = {x + tick * speed, speed + tick * (thrust - pole_share * half_length * turn * cosine),
             angle + tick * spin, spin + tick * turn};
  }
};

/// From states to the logits of pushing left and right.
struct Policy : nn::Layer {
  nn::Linear& hidden = add_module<nn::Linear>("hidden", 4, 32);
  nn::Linear& out = add_module<nn::Linear>("out", 32, 2);
  Tensor forward(const Tensor& states) override { return out(tanh(hidden(states))); }
};

struct Play {
  Weights weights;
  int episodes = 0;
  TROUPE_MESSAGE("play", weights, episodes)
};

/// A row for each step of each episode.
struct Steps {
  Tensor states, actions, returns;
  TROUPE_FIELDS(states, actions, returns)
};

class Rollout : public rpc::Actor {
 public:
  using Actor::Actor;
  caf::behavior make_behavior() override {
    return handlers([this](const Play& order) { return play(order); });
  }

 private:
  Steps play(const Play& order) {
    const NoGrad no_grad;
    policy_.load(order.weights);
    std::vector<float> states;
    std::vector<int64_t> actions;
    std::vector<float> returns;
    for (int episode = 0; episode < order.episodes; ++episode) {
      const auto start = (0.1 * rand({4}) - 0.05).to_vector<float>();
      CartPole cart{start[0], start[1], start[2], start[3]};
      int length = 0;
      for (; length < longest_episode && cart.is_up(); ++length) {
        const std::vector state{cart.x, cart.speed, cart.angle, cart.spin};
        states.insert(states.end(), state.begin(), state.end());
        actions.push_back(multinomial(softmax(policy_(tensor(state)), -1), 1).item<int64_t>());
        cart.push(actions.back() == 1);
      }
      // Each step earns 1, discounted by 0.99. A pole that is still up would go on earning.
      for (int left = length; left > 0; --left)
        returns.push_back(cart.is_up() ? 100
                                       : 100 * (1 - std::pow(0.99F, static_cast<float>(left))));
    }
    return {tensor(states, {-1, 4}), tensor(actions), tensor(returns)};
  }

  Policy policy_;
};

struct Improve {
  int round = 0;
  TROUPE_MESSAGE("improve", round)
};

class Learner : public rpc::Actor {
 public:
  Learner(caf::actor_config& config, rpc::ActorGroup rollouts)
      : Actor(config), pool_(std::move(rollouts)) {}

  caf::behavior make_behavior() override {
    return handlers([this](const Improve&) {
      std::vector<rpc::Future<Steps>> games(20);
      for (auto& game : games) game = pool_.ask<Steps>(Play{policy_.weights(), 5});
      return then(rpc::when_all(games),
                  [this](const std::vector<Steps>& all) { return learn(all); });
    });
  }

 private:
  /// Returns the mean length of the episodes.
  double learn(const std::vector<Steps>& all) {
    const auto joined = [&](Tensor Steps::* field) {
      Tensors parts;
      for (const Steps& steps : all) parts.push_back(steps.*field);
      return cat(parts);
    };
    const Tensor returns = joined(&Steps::returns);
    const Tensor advantages = (returns - mean(returns)) / (stddev(returns) + 1e-6);
    const Tensor surprise =
        cross_entropy(policy_(joined(&Steps::states)), joined(&Steps::actions), Reduce::none);
    optimizer_.zero_grad();
    mean(advantages * surprise).backward();
    optimizer_.step();
    return static_cast<double>(returns.numel()) / 100;
  }

  rpc::ActorPool pool_;
  Policy policy_;
  optim::Optimizer optimizer_{policy_.parameters(), optim::AdamW{.lr = 0.02}};
};

void train() {
  const rpc::Child rollouts = rpc::child<Rollout>("rollout").copies(6);
  const rpc::Child learner = rpc::child<Learner>("learner", rollouts.group()).on({0});
  rpc::supervise("cartpole", {learner, rollouts}).wait();

  for (int round = 1; round <= 500; ++round) {
    const double length = learner.handle().ask<double>(Improve{round}).wait();
    fmt::print("round {}: the pole stays up for {:.1f} steps\n", round, length);
    if (length >= solved) {
      fmt::print("solved\n");
      return;
    }
  }
  throw Error("500 rounds have not solved it");
}

}  // namespace

int main(int argc, char** argv) {
  ::setlinebuf(stdout);
  register_messages<Play, Improve>();
  rpc::register_actor<Rollout>("Rollout", caf::detached);
  rpc::register_actor<Learner, rpc::ActorGroup>("Learner", caf::detached);
  const auto work = [] {
    fmt::print("{} is up, as process {}\n", rpc::self().name, ::getpid());
    if (rpc::self().rank == 0) train();
  };
  return rpc::run(argc, argv, work, {.workers = 4, .restarts = 100});
}
