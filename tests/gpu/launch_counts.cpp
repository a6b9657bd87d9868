// Counts the launches and the bytes of training Llama-3.2-1B in bf16, on a dry run of the emulator.
// These are counts, and say nothing about speed. It fails if full training exceeds its budget.

#include <cstdlib>

#include "emulator/counts.hpp"
#include "troupe/lm/models.hpp"
#include "troupe/lm/packed_batch.hpp"
#include "troupe/pipeline/pipe.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

using emulator::Count;
using emulator::Counts;

constexpr int64_t records = 4;
constexpr int64_t record_length = 2048;

lm::ModelConfig llama_1b(int64_t lora_rank) {
  return {.vocabulary = 128'256,
          .positions = 131'072,
          .width = 2048,
          .inner_width = 8192,
          .layers = 16,
          .heads = 32,
          .activation = "silu",
          .family = "llama",
          .settings = R"({"rope_theta": 500000, "rope_scaling": {"rope_type": "llama3",
              "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4,
              "original_max_position_embeddings": 8192}})",
          .lora = {.rank = lora_rank, .alpha = 16},
          .key_value_heads = 8,
          .head_width = 64};
}

/// What one more microbatch adds to a step.
Counts microbatch_counts(const lm::ModelConfig& config) {
  Cluster cluster({.stages = 1, .in_process = true});
  PipeOptions options{.loss = lm::packed_loss};
  options.devices = {Device{Device::Kind::cuda}};
  options.precision = Precision::bf16;
  for (const auto& [name, shape] : tensor_shapes(lm::make_model(config))) {
    if (lm::is_lora(name)) continue;
    options.weights[name] = LazyTensor::of(zeros({}, DType::bf16).expand(shape));
  }
  Pipe pipe(cluster, lm::model_spec(config), options);

  const Tensor ids = zeros({record_length}, DType::i64);
  const Batch packed = lm::PackedBatch::pack(std::vector(records, Example{ids, ids})).to_batch();
  const auto step = [&](size_t microbatches) {
    pipe.train_step(Batch::dealt(std::vector(microbatches, packed)), {});
    return emulator::take_counts();
  };
  step(1);
  step(1);
  const Counts with_one = step(1);
  Counts added = step(2);
  for (const auto& [name, count] : with_one) {
    added[name].launches -= count.launches;
    added[name].bytes -= count.bytes;
  }
  return added;
}

/// Gives all the launches, and the bytes outside the products.
Count print(std::string_view title, const Counts& counts) {
  const auto line = [](std::string_view name, Count count) {
    fmt::print("  {:<40}{:>9}{:>9.1f}\n", name, count.launches,
               static_cast<double>(count.bytes) / 1e9);
  };
  fmt::print("{:<42}{:>9}{:>9}\n", title, "launches", "GB");
  Count total;
  for (const auto& [name, count] : counts) {
    if (count.launches > 0) line(name, count);
    total.launches += count.launches;
    if (name != "a matmul") total.bytes += count.bytes;
  }
  line("all launches; bytes outside the matmuls", total);
  return total;
}

int count_and_check() {
  ::setenv("TROUPE_CUDA_PLUGIN", EMULATED_PLUGIN, 0);
  ::setenv("TROUPE_EMULATED_DRY_RUN", "1", 1);
  ::setenv("TROUPE_EMULATED_MEMORY", "85899345920", 1);
  lm::register_models();
  fmt::print("One microbatch of 4 x 2,048 tokens. These are counts, not timings.\n");
  const Count full = print("All weights trained", microbatch_counts(llama_1b(0)));
  print("LoRA of rank 8", microbatch_counts(llama_1b(8)));

  constexpr Count budget{.launches = 1000, .bytes = 82'600'000'000};
  if (full.launches <= budget.launches && full.bytes <= budget.bytes) return 0;
  fmt::print("Full training is over its budget of {} launches and {} bytes\n", budget.launches,
             budget.bytes);
  return 1;
}

}  // namespace
}  // namespace troupe::test

int main() { return troupe::test::count_and_check(); }
