// A user's own settings, layer, optimizer, loss and schedule, through public headers alone.

#include "models.hpp"
#include "support/expect.hpp"
#include "troupe/tensor/stream.hpp"

namespace troupe::test {
namespace {

/// gain * x^3, with its own kernel and backward, and a buffer that counts the rows that it has
/// seen.
class Cubic final : public nn::Layer {
 public:
  Tensor forward(const Tensor& x) override {
    if (is_training()) observe(full({}, x.size(0)));
    const Tensor in = x.detach().contiguous();
    const Tensor out = empty_like(in);
    launch([=] {
      std::transform(in.data<float>(), in.data<float>() + in.numel(), out.data<float>(),
                     [](float v) { return v * v * v; });
    });
    return gain_ * autograd::record("cubic", {x}, out,
                                    [x = autograd::Saved(x)](const Tensor& grad, autograd::Needs) {
                                      return autograd::Gradients{3 * square(*x) * grad};
                                    });
  }

 private:
  void update_buffers(const Tensors& reports) override { rows_ += sum(stack(reports)); }

  Tensor gain_ = add_parameter("gain", {}, nn::init::uniform(0.5, 1));
  Tensor rows_ = add_buffer("rows", zeros({}));
};

struct Tower {
  int64_t width = 0;
  int floors = 0;
  TROUPE_FIELDS(width, floors)
};

Model make_tower(const Tower& tower) {
  Model model;
  for (int i = 0; i < tower.floors; ++i) {
    model.add<nn::Linear>(fmt::format("linear{}", i), tower.width, tower.width);
    model.add<Cubic>(fmt::format("cubic{}", i));
  }
  return model;
}

struct Adagrad {
  double lr = 0;
  double eps = 0;
  TROUPE_FIELDS(lr, eps)

  void operator()(const optim::Update& update) const {
    const Tensor grad = update.grad * update.grad_scale;
    const Tensor& squares = update.remembered("squares") += square(grad);
    update.parameter -= update.lr * grad / sqrt(squares + eps);
  }
};

/// The target is a class and a weight per row.
Loss weighted_classes(const Batch& logits, const Batch& target) {
  const Tensor& classes = target[0].tensor();
  const Tensor& weights = target[1].tensor();
  return {sum(weights * cross_entropy(logits.tensor(), classes, Reduce::none)),
          sum(weights),
          {{"accuracy", sum(weights * (argmax(logits.tensor(), -1) == classes))}}};
}

/// One microbatch at a time, with every weight gradient at the very end.
Schedule leisurely(int stages, int microbatches) {
  Schedule schedule;
  for (int stage = 0; stage < stages; ++stage) {
    schedule.placement.push_back(stage);
    std::vector<Action>& actions = schedule.actions.emplace_back();
    for (int i = 0; i < microbatches; ++i) {
      actions.push_back({Action::Kind::forward, stage, i});
      actions.push_back({Action::Kind::input_gradient, stage, i});
    }
    for (int i = 0; i < microbatches; ++i)
      actions.push_back({Action::Kind::weight_gradient, stage, i});
  }
  return schedule;
}

TEST(CustomParts, WorkTogetherAcrossProcessesUnderEverySchedule) {
  Cluster cluster({.stages = 2});
  const ModelSpec model{"tower", Tower{.width = 4, .floors = 3}};
  const Tensor x = randn({7, 4});
  const Batch target{randint(0, 4, {7}), rand({7})};
  PipeOptions options{
      .microbatches = 3, .loss = "weighted", .optimizer = Adagrad{.lr = 0.1, .eps = 1e-2}};
  const Loss first = weighted_classes(Chain(model.make()).forward(x), target);

  std::optional<Weights> reference;
  const auto check = [&](const PipeOptions& each) {
    expect_pipelined_equals_plain(cluster, model, each, {{x, target}, {x, target}});
    Pipe pipe(cluster, model, each);
    EXPECT_NEAR(pipe.train_step(x, target).metrics.at("accuracy"),
                (first.metrics.at("accuracy") / first.count).item(), 1e-6);
    pipe.evaluate(x, target);
    EXPECT_FALSE(pipe.train_step(x * NAN, target).applied);
    EXPECT_EQ(pipe.weights().at("cubic2.rows").read().item(), 7)
        << "once, and only for the applied step";
    if (!reference) reference = snapshot(pipe.weights());
    EXPECT_TRUE(same_weights(pipe.weights(), *reference));
  };
  each_schedule_and_mode(options, check);
  options.schedule = leisurely;
  check(options);
}

}  // namespace

void register_custom_parts() {
  register_model("tower", make_tower);
  register_optimizer<Adagrad>();
  register_loss("weighted", weighted_classes);
}

}  // namespace troupe::test
