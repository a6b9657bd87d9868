// Whole models train to the same weights on every machine that runs these tests. A change to a
// kernel's or a layer's order of operations changes the digests, and then they are recorded anew.

#include "tensor/cpu/targets.hpp"
#include "troupe/lm/models.hpp"
#include "troupe/pipeline/pipe.hpp"
#include "troupe/tensor/checksum.hpp"
#include "troupe/tensor/cores.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::test {
namespace {

/// The microbatches are large enough for eight threads to share a product.
std::string digest_after_training(const std::string& family, const ClusterOptions& layout) {
  const lm::ModelConfig config{.vocabulary = 67,
                               .positions = 48,
                               .width = 48,
                               .inner_width = 520,
                               .layers = 1,
                               .heads = 4,
                               .attention_dropout = 0.1,
                               .family = family,
                               .key_value_heads = 2,
                               .head_width = 12};
  const UseRandomKey key(1);
  const Tensor ids = randint(0, config.vocabulary, {4, 49});
  Cluster cluster(layout);
  Pipe pipe(cluster, lm::model_spec(config), {.microbatches = 1, .clip = 0.5});
  for (int step = 0; step < 2; ++step) pipe.train_step(ids.slice(1, 0, -1), ids.slice(1, 1));
  Checksum checksum;
  for (const auto& [name, weight] : pipe.weights()) checksum.add(weight.read());
  return checksum.text();
}

void expect_recorded_digests(const ClusterOptions& layout) {
  EXPECT_EQ(digest_after_training("gpt2", layout), "11d1157fa9940ccb");
  EXPECT_EQ(digest_after_training("llama", layout), "bde2ba8cbe34c42c");
}

TEST(SameWeights, OnEveryInstructionSet) {
  on_each_instruction_set(
      [] { expect_recorded_digests({.stages = 1, .in_process = true, .threads = 1}); });
}

TEST(SameWeights, OnEveryNumberOfThreads) {
  for (const int threads : {0, 2, 3, 8}) {
    SCOPED_TRACE(fmt::format("{} threads", threads));
    expect_recorded_digests({.stages = 2, .in_process = true, .threads = threads});
  }
}

TEST(Threads, StagesShareTheCoresUnlessToldOtherwise) {
  const int cores = available_cores();
  EXPECT_EQ(Cluster({.stages = 1, .in_process = true}).options().threads, cores);
  EXPECT_EQ(Cluster({.stages = cores, .in_process = true}).options().threads, 1);
  EXPECT_EQ(Cluster({.stages = cores + 1, .in_process = true}).options().threads, 1);
  EXPECT_EQ(Node().stage_threads(1), cores);
  EXPECT_EQ(Node().stage_threads(machine_cores()), 1);
  EXPECT_EQ(Node({.threads = 5}).stage_threads(2), 5);
}

}  // namespace
}  // namespace troupe::test
