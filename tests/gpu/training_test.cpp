// The real models, on two GPUs that exchange their tensors through NCCL, against the CPU.

#include <map>

#include <gmock/gmock.h>

#include "gpu/emulator/counts.hpp"
#include "harness/harness.hpp"
#include "support/devices.hpp"
#include "support/expect.hpp"
#include "troupe/actors/status.hpp"
#include "troupe/lm/models.hpp"
#include "troupe/lm/packed_batch.hpp"
#include "troupe/pipeline/pipe.hpp"
#include "troupe/tensor/ops.hpp"
#include "unet_model.hpp"

namespace troupe::test {
namespace {

struct Task {
  ModelSpec model;
  PipeOptions options;
  std::function<Example()> batch;
};

/// With dropout, and an embedding that the two stages share.
Task language_task(lm::ModelConfig config) {
  config.vocabulary = 50;
  config.positions = 12;
  config.width = 16;
  config.inner_width = 40;
  config.layers = 2;
  config.heads = 2;
  config.embedding_dropout = config.attention_dropout = config.residual_dropout = 0.1;
  config.init_deviation = 0.2;
  return {lm::model_spec(config), {}, [] {
            const Tensor ids = randint(0, 50, {9, 13});
            return Example{ids.slice(1, 0, -1), ids.slice(1, 1)};
          }};
}

/// Records of unequal lengths, whose first tokens are not learned.
Task packed_task(const lm::ModelConfig& config) {
  Task task = language_task(config);
  task.options.loss = lm::packed_loss;
  task.batch = [] {
    const auto record = [](int64_t length) {
      const Tensor targets = randint(0, 50, {length});
      targets.slice(0, 0, length / 2).copy_(ignore_index);
      return Example{randint(0, 50, {length}), targets};
    };
    return Example{
        Batch::dealt({lm::PackedBatch::pack({record(12), record(1), record(5)}).to_batch(),
                      lm::PackedBatch::pack({record(7), record(7)}).to_batch()}),
        {}};
  };
  return task;
}

/// With skips that cross the cut, and running statistics.
Task image_task() {
  return {{"unet", unet::Settings{.channels = 3, .levels = 2}}, {.loss = "mse"}, [] {
            const Tensor clean = upsample(rand({9, 1, 2, 3}), {8, 12});
            return Example{clean + 0.2 * randn(clean.shape()), clean};
          }};
}

using Trained = std::map<std::string, Tensor>;

/// The weights after three steps, and each step's loss and gradient norm.
Trained train(Cluster& cluster, const Task& task, const Scheduler& schedule,
              const Devices& devices) {
  const UseRandomKey key(1);
  PipeOptions options = task.options;
  options.microbatches = 4;
  options.clip = 1;
  // AdamW would otherwise blow up the rounding in gradients that are truly zero.
  options.optimizer = optim::AdamW{.lr = 0.01, .eps = 1e-3};
  options.schedule = schedule;
  options.devices = devices;
  Pipe pipe(cluster, task.model, options);
  Trained trained;
  for (int step = 0; step < 3; ++step) {
    const auto [input, target] = task.batch();
    const StepResult result = pipe.train_step(input, target);
    trained[fmt::format("step {}", step)] = tensor({result.loss, result.grad_norm});
  }
  for (const auto& [name, lazy] : pipe.weights()) trained[name] = lazy.read();
  return trained;
}

Trained train_unsplit(const Task& task, const Devices& devices) {
  Cluster cluster({.stages = 1, .in_process = true});
  return train(cluster, task, schedules::gpipe, devices);
}

void expect_same(const Trained& got, const Trained& expected) {
  for (const auto& [part, x] : expected) EXPECT_TRUE(same_bits(got.at(part), x)) << part;
}

void expect_as_on_cpu_under_every_schedule(const Task& task, bool in_process, double rtol = 1e-4,
                                           double atol = 2e-5) {
  const Trained on_cpu = train_unsplit(task, {});
  const Trained on_one_gpu = train_unsplit(task, {cuda()});
  Cluster cluster({.stages = 2, .in_process = in_process});
  for (const auto& [name, schedule] : schedules::all()) {
    SCOPED_TRACE(name);
    if (is_emulated()) emulator::take_counts();
    const Trained split = train(cluster, task, schedule, {cuda(0), cuda(1)});
    if (is_emulated() && in_process) {
      EXPECT_GT(emulator::take_counts()["a copy between GPUs"].launches, 0);
    }
    for (const auto& [part, expected] : on_cpu) {
      EXPECT_TRUE(close(split.at(part), expected, rtol, atol)) << part;
      EXPECT_TRUE(same_bits(split.at(part), on_one_gpu.at(part))) << part;
    }
  }
}

class CudaTraining : public testing::Test {
 protected:
  void SetUp() override { REQUIRE_CUDA(2); }
};

TEST_F(CudaTraining, GptOnTwoThreadsMatchesTheCpuUnderEverySchedule) {
  expect_as_on_cpu_under_every_schedule(language_task({}), true);
}

TEST_F(CudaTraining, GptInTwoProcessesMatchesTheCpuUnderEverySchedule) {
  expect_as_on_cpu_under_every_schedule(language_task({}), false);
}

TEST_F(CudaTraining, PackedRecordsMatchTheCpuUnderEverySchedule) {
  expect_as_on_cpu_under_every_schedule(packed_task({}), true);
}

TEST_F(CudaTraining, GptInBf16FromGraphsStaysNearTheCpuUnderEverySchedule) {
  Task task = language_task({});
  task.options.precision = Precision::bf16;
  task.options.graphs = true;
  expect_as_on_cpu_under_every_schedule(task, true, 0.02, 0.01);
}

TEST_F(CudaTraining, LlamaWithGroupedHeadsMatchesTheCpuUnderEverySchedule) {
  expect_as_on_cpu_under_every_schedule(
      language_task(
          {.activation = "silu", .family = "llama", .key_value_heads = 1, .head_width = 8}),
      true);
}

TEST_F(CudaTraining, WindowsNormedHeadsAndParallelBlocksMatchTheCpu) {
  for (const auto& [family, settings] :
       {std::pair("gemma3_text", R"({"sliding_window": 5, "sliding_window_pattern": 2})"),
        {"gpt_neox", R"({"rotary_pct": 0.5})"}}) {
    SCOPED_TRACE(family);
    expect_as_on_cpu_under_every_schedule(
        packed_task(
            {.family = family, .settings = settings, .key_value_heads = 1, .head_width = 8}),
        true);
  }
}

TEST_F(CudaTraining, ExpertsWithTheirRoutersLossMatchTheCpuFromGraphs) {
  Task task = packed_task({.activation = "silu",
                           .family = "qwen3_moe",
                           .settings = R"({"num_experts": 3, "num_experts_per_tok": 2,
                                           "moe_intermediate_size": 5, "output_router_logits": true})",
                           .key_value_heads = 1,
                           .head_width = 8});
  task.options.graphs = true;
  expect_as_on_cpu_under_every_schedule(task, true);
}

TEST_F(CudaTraining, DeltaNetUnderLoraMatchesTheCpu) {
  expect_as_on_cpu_under_every_schedule(
      packed_task({.activation = "silu",
                   .family = "qwen3_5_text",
                   .settings = R"({"full_attention_interval": 2, "linear_num_key_heads": 1,
                                   "linear_num_value_heads": 2, "linear_key_head_dim": 5,
                                   "linear_value_head_dim": 3})",
                   .lora = {.rank = 2, .alpha = 4},
                   .key_value_heads = 1,
                   .head_width = 8}),
      true);
}

TEST_F(CudaTraining, ThreeReplicasAddInOneOrderOverNcclPeerCopiesAndTheRing) {
  REQUIRE_CUDA(3);
  Task task = image_task();
  task.batch = [] { return Example{randn({12, 1, 8, 12}), randn({12, 1, 8, 12})}; };
  Cluster processes({.stages = 1, .replicas = 3});
  Cluster threads({.stages = 1, .in_process = true, .replicas = 3});
  const Trained over_the_ring = train(processes, task, schedules::gpipe, {cuda(0)});
  for (Cluster* cluster : {&processes, &threads}) {
    expect_same(train(*cluster, task, schedules::gpipe, {cuda(0), cuda(1), cuda(2)}),
                over_the_ring);
  }
}

// Each GPU has a link to its neighbour, for activations and the tied weight, and one to its
// replica.
TEST_F(CudaTraining, SumsAndTransfersShareOneOrderUnderEverySchedule) {
  REQUIRE_CUDA(4);
  const Task task = language_task({});
  Cluster threads({.stages = 1, .in_process = true, .replicas = 2});
  const Trained unsplit = train(threads, task, schedules::gpipe, {cuda(0)});
  Cluster processes({.stages = 2, .replicas = 2});
  for (const auto& [name, schedule] : schedules::all()) {
    SCOPED_TRACE(name);
    expect_same(train(processes, task, schedule, {cuda(0), cuda(1), cuda(2), cuda(3)}), unsplit);
  }
}

/// Trains on two nodes, of which the second has `settings` for its emulator. Gives the losses of
/// nodes and links that the run has announced.
std::string train_with_a_broken_transfer(int replicas, std::vector<std::string> settings) {
  Task task = language_task({});
  Cluster threads({.stages = 1, .in_process = true, .replicas = replicas});
  const Trained undisturbed = train(threads, task, schedules::gpipe, {cuda(0)});
  std::string losses;
  task.options.on_event = [&](const PipeEvent& event) {
    if (event.kind == PipeEvent::Kind::loss) losses += event.text;
  };
  const std::vector<std::string> node{std::filesystem::read_symlink("/proc/self/exe"), "node",
                                      "--patience=1"};
  settings.insert(settings.end(), node.begin(), node.end());
  const Process first("/usr/bin/env", node);
  const Process second("/usr/bin/env", settings);
  Cluster cluster({.nodes = {first.address(), second.address()}, .replicas = replicas});
  expect_same(train(cluster, task, schedules::gpipe, {cuda(0), cuda(1)}), undisturbed);
  return losses;
}

TEST_F(CudaTraining, StuckTransferOrSumIsALostLinkAndChangesNoBit) {
  if (!is_emulated()) GTEST_SKIP() << "it needs the emulator's broken transfers";
  for (const int replicas : {1, 2}) {
    EXPECT_THAT(train_with_a_broken_transfer(replicas, {"TROUPE_EMULATED_BROKEN_TRANSFER=14"}),
                testing::HasSubstr("bytes between their GPUs has not finished in"));
  }
}

TEST_F(CudaTraining, FailedTransportIsALostLinkAndChangesNoBit) {
  if (!is_emulated()) GTEST_SKIP() << "it needs the emulator's broken transfers";
  for (const int replicas : {1, 2}) {
    EXPECT_THAT(train_with_a_broken_transfer(replicas, {"TROUPE_EMULATED_BROKEN_TRANSFER=14",
                                                        "TROUPE_EMULATED_REPORTS_ERROR=1"}),
                testing::HasSubstr("is lost: communicating: NCCL failed: a network error"));
  }
}

TEST_F(CudaTraining, QuantizedBaseUnderLoraMatchesTheCpu) {
  for (const lm::Quantization quantization : {lm::Quantization::int8, lm::Quantization::int4}) {
    Task task = packed_task({});
    task.model = lm::model_spec({.vocabulary = 50,
                                 .positions = 12,
                                 .width = 32,
                                 .inner_width = 64,
                                 .layers = 2,
                                 .heads = 2,
                                 .activation = "silu",
                                 .init_deviation = 0.2,
                                 .family = "llama",
                                 .lora = {.rank = 2, .alpha = 4},
                                 .quantization = quantization,
                                 .key_value_heads = 1,
                                 .head_width = 16});
    const Trained on_cpu = train_unsplit(task, {});
    Cluster cluster({.stages = 2});
    for (const auto& [part, got] : train(cluster, task, schedules::gpipe, {cuda(0), cuda(1)})) {
      EXPECT_TRUE(close(got, on_cpu.at(part), 1e-4, 2e-5)) << part;
    }
  }
}

TEST_F(CudaTraining, LongRecordsInBf16StayNearTheCpuAndKeepTheirBitsWhenSplitAndReplayed) {
  Task task{lm::model_spec({.vocabulary = 50,
                            .positions = 100,
                            .width = 16,
                            .inner_width = 40,
                            .layers = 2,
                            .heads = 2,
                            .activation = "silu",
                            .init_deviation = 0.2,
                            .family = "llama",
                            .key_value_heads = 1,
                            .head_width = 8}),
            {.loss = lm::packed_loss, .precision = Precision::bf16},
            [] {
              const auto record = [](int64_t n) {
                return Example{randint(0, 50, {n}), randint(0, 50, {n})};
              };
              return Example{
                  Batch::dealt({lm::PackedBatch::pack({record(90), record(7)}).to_batch()}), {}};
            }};
  const Trained on_cpu = train_unsplit(task, {});
  const Trained unsplit = train_unsplit(task, {cuda()});
  for (const auto& [part, got] : unsplit)
    EXPECT_TRUE(close(got, on_cpu.at(part), 0.02, 0.02)) << part;
  task.options.graphs = true;
  Cluster cluster({.stages = 2, .in_process = true});
  expect_same(train(cluster, task, schedules::gpipe, {cuda(0), cuda(1)}), unsplit);
}

// A node that lets NCCL leave its host is out of reach for one that does not, as another host is.
TEST_F(CudaTraining, GpusThatNcclMayNotLinkUseTlsWithTheSameBitsAndTheRunSaysSo) {
  Task task = image_task();
  const Trained unsplit = train_unsplit(task, {cuda()});
  std::string warnings;
  task.options.on_event = [&](const PipeEvent& event) {
    if (event.kind == PipeEvent::Kind::warning) warnings += event.text;
  };
  const auto bytes_sent_on = [&](const std::string& setting) {
    const std::string program = std::filesystem::read_symlink("/proc/self/exe");
    const Process first("/usr/bin/env", {"TROUPE_NCCL_BETWEEN_HOSTS=0", program, "node"});
    const Process second("/usr/bin/env", {"TROUPE_NCCL_BETWEEN_HOSTS=" + setting, program, "node"});
    Cluster cluster({.nodes = {first.address(), second.address()}});
    expect_same(train(cluster, task, schedules::gpipe, {cuda(0), cuda(1)}), unsplit);
    // Starting and training send much else, so the count is of forward passes alone.
    PipeOptions options = task.options;
    options.devices = {cuda(0), cuda(1)};
    options.recovery.attempts = 0;
    // A planned cut would follow the nodes' measured speeds, and might leave the skip uncut.
    const auto layers = static_cast<int>(task.model.make().layers.size());
    options.balance = {layers / 2, layers - layers / 2};
    Pipe pipe(cluster, task.model, options);
    const auto sent_after_a_pass = [&] {
      const NoGrad no_grad;
      pipe.forward(randn({64, 1, 8, 12}));
      const std::vector<NodeStatus> nodes = ask_nodes({first.address()});
      const std::vector<LinkTraffic>& links = nodes[0].report->links;
      return std::ranges::find(links, cluster.workers()[1].node, &LinkTraffic::node)->sent;
    };
    const int64_t before = sent_after_a_pass();
    return sent_after_a_pass() - before;
  };
  const int64_t skip_bytes = 64 * 3 * 8 * 12 * 4;  // Across the cut.
  EXPECT_LT(bytes_sent_on("0"), skip_bytes / 2);
  EXPECT_EQ(warnings, "");
  EXPECT_GT(bytes_sent_on("1"), skip_bytes);
  EXPECT_NE(warnings.find("pass through host memory and TLS"), std::string::npos) << warnings;
}

TEST_F(CudaTraining, UnetOnTwoThreadsMatchesTheCpuUnderEverySchedule) {
  expect_as_on_cpu_under_every_schedule(image_task(), true);
}

TEST_F(CudaTraining, UnetInTwoProcessesMatchesTheCpuUnderEverySchedule) {
  expect_as_on_cpu_under_every_schedule(image_task(), false);
}

}  // namespace
}  // namespace troupe::test

int main(int argc, char** argv) {
  troupe::lm::register_models();
  unet::register_model();
  return troupe::test::run_tests(argc, argv);
}
