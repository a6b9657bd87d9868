// The real models, on two GPUs that exchange their tensors through NCCL, against the CPU.

#include <map>

#include <dlfcn.h>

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

/// In this process. Only the emulator can tell.
uint64_t nccl_launches() {
  void* plugin = ::dlopen(std::getenv("TROUPE_CUDA_PLUGIN"), RTLD_NOW | RTLD_NOLOAD);
  return reinterpret_cast<uint64_t (*)()>(::dlsym(plugin, "emulated_nccl_launches"))();
}

void expect_as_on_cpu_under_every_schedule(const Task& task, bool in_process, double rtol = 1e-4,
                                           double atol = 2e-5) {
  const Trained on_cpu = train_unsplit(task, {});
  const Trained on_one_gpu = train_unsplit(task, {cuda()});
  Cluster cluster({.stages = 2, .in_process = in_process});
  for (const auto& [name, schedule] : schedules::all()) {
    SCOPED_TRACE(name);
    const uint64_t before = is_emulated() ? nccl_launches() : 0;
    const Trained split = train(cluster, task, schedule, {cuda(0), cuda(1)});
    if (is_emulated() && in_process) {
      EXPECT_GT(nccl_launches(), before);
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

TEST_F(CudaTraining, ThreeReplicasAddInOneOrderOverNcclAndOverTheRing) {
  REQUIRE_CUDA(3);
  Cluster cluster({.stages = 1, .in_process = true, .replicas = 3});
  Task task = image_task();
  task.batch = [] { return Example{randn({12, 1, 8, 12}), randn({12, 1, 8, 12})}; };
  const Trained on_one_gpu = train(cluster, task, schedules::gpipe, {cuda(0)});
  const uint64_t before = is_emulated() ? nccl_launches() : 0;
  const Trained on_three = train(cluster, task, schedules::gpipe, {cuda(0), cuda(1), cuda(2)});
  EXPECT_TRUE(!is_emulated() || nccl_launches() > before);
  for (const auto& [part, expected] : on_one_gpu)
    EXPECT_TRUE(same_bits(on_three.at(part), expected)) << part;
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
    const Trained split = train(cluster, task, schedules::gpipe, {cuda(0), cuda(1)});
    for (const auto& [part, expected] : unsplit)
      EXPECT_TRUE(same_bits(split.at(part), expected)) << part;
    const std::vector<NodeStatus> nodes = ask_nodes({first.address()});
    int64_t sent = 0;
    for (const LinkTraffic& link : nodes[0].report->links) sent += link.sent;
    return sent;
  };
  const int64_t beside_nccl = bytes_sent_on("0");
  EXPECT_EQ(warnings, "");
  const int64_t skip_bytes = 3 * 9 * 3 * 8 * 12 * 4;  // Of three steps, across the cut.
  EXPECT_GT(bytes_sent_on("1"), beside_nccl + skip_bytes / 2);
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
