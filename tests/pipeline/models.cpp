#include "models.hpp"

#include <deque>

#include "harness/harness.hpp"
#include "support/devices.hpp"
#include "support/expect.hpp"

namespace troupe::test {
namespace {

std::deque<Model> made_by_tests;

class NetLayer final : public nn::Layer {
 public:
  explicit NetLayer(Net::Unit unit) : unit_(std::move(unit)) { freeze(unit_.frozen); }

  Tensor forward(const Tensor& x) override {
    Tensor y = dropout(tanh(linear_(x)), unit_.dropout, is_training());
    for (const std::string& name : unit_.pops) y = y + mean(pop(name), -1, true);
    for (const std::string& name : unit_.stashes) stash(name, y);
    return y;
  }

 private:
  Net::Unit unit_;
  nn::Linear& linear_ = add_module<nn::Linear>("linear", unit_.in, unit_.out);
};

testing::AssertionResult compare(const Weights& actual, const Weights& expected,
                                 const auto& agree) {
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "the counts differ";
  for (const auto& [name, tensor] : expected) {
    if (auto result = agree(actual.at(name).read(), tensor.read()); !result)
      return result << " in " << name;
  }
  return testing::AssertionSuccess();
}

}  // namespace

Net Net::mlp(const std::vector<int64_t>& widths, double dropout) {
  Net net;
  for (size_t i = 1; i < widths.size(); ++i)
    net.units.push_back({widths[i - 1], widths[i], dropout});
  return net;
}

Model make_net(const Net& net) {
  Model model;
  for (const Net::Unit& unit : net.units) {
    const std::string name = fmt::format("l{}", model.layers.size());
    model.add<NetLayer>(name, unit).skips = {unit.stashes, unit.pops};
    if (unit.follows < 0) continue;
    model.ties.push_back({fmt::format("l{}.linear.weight", unit.follows), name + ".linear.weight"});
  }
  return model;
}

ModelSpec registered(Model model) {
  made_by_tests.push_back(std::move(model));
  return {"made by a test", made_by_tests.size() - 1};
}

Cluster threads_for(int stages) { return Cluster({.stages = stages, .in_process = true}); }

PipeOptions plain_options(int microbatches) {
  return {
      .microbatches = microbatches, .loss = "mse", .optimizer = optim::SGD{.lr = 0.5}, .seed = 7};
}

PipeOptions device_options(int microbatches) {
  PipeOptions options = plain_options(microbatches);
  options.optimizer = optim::AdamW{.lr = 0.01};
  if (test_device().is_cuda()) options.devices = Devices::all_gpus();
  return options;
}

ModelSpec eventful_net() {
  Net net = Net::mlp({3, 3, 5, 4, 6, 3, 3}, 0.2);
  net.units[0].stashes = net.units[5].pops = {"long"};
  net.units[1].stashes = net.units[3].pops = {"short"};
  net.units[2].frozen = true;
  net.units[5].follows = 0;
  return {"net", net};
}

Example example_for(int64_t step, int64_t rows) {
  const UseRandomKey key(step);
  const Tensor x = randn({rows, 3});
  return {x, -x};
}

void train_to(Pipe& pipe, int64_t steps) {
  while (pipe.steps() < steps) {
    const auto [input, target] = example_for(pipe.steps());
    pipe.train_step(input, target);
  }
}

Weights undisturbed_weights(PipeOptions options, const std::function<void(Pipe&)>& train,
                            int replicas) {
  options.checkpoints = {};
  options.balance.clear();
  Cluster cluster({.stages = 1, .in_process = true, .replicas = replicas});
  Pipe pipe(cluster, eventful_net(), options);
  train(pipe);
  return snapshot(pipe.weights());
}

std::function<void(const PipeEvent&)> EventLog::listener() {
  return [this](const PipeEvent& event) { events.push_back(event); };
}

std::vector<int64_t> EventLog::steps(PipeEvent::Kind kind) const {
  std::vector<int64_t> found;
  for (const PipeEvent& event : events) {
    if (event.kind == kind) found.push_back(event.step);
  }
  return found;
}

std::string EventLog::text() const {
  std::string all;
  for (const PipeEvent& event : events) all += event.text + "\n";
  return all;
}

PlainTrainer::PlainTrainer(const ModelSpec& model, PipeOptions options)
    : chain(model.make(), options.seed), options_(std::move(options)) {
  optimizer_.add_group(chain.parameters(), options_.optimizer.make(), options_.optimizer.lr);
}

StepResult PlainTrainer::train_step(const Batch& input, const Batch& target) {
  const std::vector<Batch> inputs = scatter(input, options_.microbatches);
  const std::vector<Batch> targets = scatter(target, options_.microbatches);
  nn::Observations observations;
  const nn::Observations::Scope observing(observations);
  Tensor total = zeros({});
  Tensor count = zeros({}, DType::f64);
  for (int i = 0; i < std::ssize(inputs); ++i) {
    const Loss loss =
        find_loss(options_.loss)(chain.forward(inputs[i], {options_.seed, steps_, i}), targets[i]);
    total = total + loss.sum;
    count = count + loss.count;
  }
  const Tensor loss = total / count;
  if (loss.requires_grad()) loss.backward();

  StepResult result{{.loss = loss.item(), .count = count.item()}, ++steps_};
  result.grad_norm = optim::clip_grad_norm(chain.parameters(), options_.clip);
  optimizer_.step();
  optimizer_.zero_grad();
  observations.apply();
  return result;
}

Weights snapshot(const Weights& weights) {
  Weights copy;
  for (const auto& [name, tensor] : weights) copy[name] = LazyTensor::of(tensor.read().clone());
  return copy;
}

testing::AssertionResult same_weights(const Weights& actual, const Weights& expected) {
  return compare(actual, expected, same_bits);
}

testing::AssertionResult close_weights(const Weights& actual, const Weights& expected) {
  return compare(actual, expected,
                 [](const Tensor& a, const Tensor& b) { return close(a, b, 1e-4, 1e-5); });
}

void expect_pipelined_equals_plain(Cluster& cluster, const ModelSpec& model,
                                   const PipeOptions& options,
                                   const std::vector<Example>& batches) {
  Pipe pipe(cluster, model, options);
  PlainTrainer plain(model, options);
  EXPECT_TRUE(same_weights(pipe.weights(), plain.chain.weights()));
  for (const auto& [input, target] : batches) {
    const StepResult actual = pipe.train_step(input, target);
    const StepResult expected = plain.train_step(input, target);
    EXPECT_NEAR(actual.loss, expected.loss, 1e-5 * expected.loss);
    EXPECT_NEAR(actual.grad_norm, expected.grad_norm, 1e-4 * expected.grad_norm);
    EXPECT_EQ(actual.count, expected.count);
  }
  EXPECT_TRUE(close_weights(pipe.weights(), plain.chain.weights()));
}

void each_schedule_and_mode(PipeOptions options,
                            const std::function<void(const PipeOptions&)>& test) {
  for (const auto& [name, scheduler] : schedules::all()) {
    for (const Recompute mode : {Recompute::never, Recompute::except_last, Recompute::always}) {
      SCOPED_TRACE(fmt::format("{}, recompute mode {}", name, static_cast<int>(mode)));
      options.schedule = scheduler;
      options.recompute = mode;
      test(options);
    }
  }
}

}  // namespace troupe::test

int main(int argc, char** argv) {
  troupe::register_model("net", troupe::test::make_net);
  troupe::register_model<size_t>(
      "made by a test", [](const size_t& index) { return troupe::test::made_by_tests.at(index); });
  troupe::test::register_custom_parts();
  troupe::test::register_moody_net();
  return troupe::test::run_tests(argc, argv);
}
