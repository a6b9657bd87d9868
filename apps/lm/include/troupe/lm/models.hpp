#pragma once

// Each model maps token ids [batch, time] to logits [batch, time, vocabulary], and has the
// parameter names and shapes of `transformers`, but that a block's experts make one matrix. Its
// layers are the embedding, each block's attention and MLP, and the head.
//
// To train without padding, give a `PackedBatch` as the input, and `packed_loss` as the loss.
//
// To generate, give the pipe to a `Generator`.

#include "troupe/lm/config.hpp"
#include "troupe/pipeline/model.hpp"
#include "troupe/pipeline/simulate.hpp"

namespace troupe::lm {

/// Throws what `ModelConfig::check` does.
Model make_model(const ModelConfig& config);
/// The same model as a spec for a `Pipe`, which needs `register_models`.
ModelSpec model_spec(const ModelConfig& config);

/// How much there is to compute in some samples.
struct Workload {
  int64_t tokens = 0;
  int64_t labels = 0;
  int64_t pairs = 0;  ///< The sum of the samples' squared lengths, which attention grows with.

  static Workload of_sample(int64_t tokens, int64_t labels) {
    return {tokens, labels, tokens * tokens};
  }
  Workload& operator+=(const Workload& other);
};

/// About how long a forward pass of the whole model takes, counted in multiplications.
class ForwardCost {
 public:
  explicit ForwardCost(const ModelConfig& config);

  double operator()(const Workload& work) const;

 private:
  int64_t width_, head_products_;
  int64_t attending_blocks_ = 0;
  double block_products_ = 0;  // Of all the blocks, but for what grows with a sample's length.
};

/// `estimated_costs`, for microbatches that share `work` evenly.
std::vector<Cost> training_costs(const ModelConfig& config, const Workload& work,
                                 int64_t microbatches = 1, const Weights& stored = {});

/// `measured_costs`, from timing one block of each kind.
std::vector<Cost> timed_training_costs(const ModelConfig& config, const Batch& microbatch,
                                       int threads, const Weights& stored = {});

/// How many rows of logits the head makes at a time for a packed batch: enough for a product to run
/// at full speed on that device.
int64_t logit_chunk_rows(int64_t vocabulary, Device device = {});

/// Registers the language model, and the losses `packed_loss` and `dpo_loss`. Call it once, at the
/// start of `main`.
void register_models();

}  // namespace troupe::lm
