// A microbatch's target is {answers, reference log-odds, beta}. `answers` says whose each label is:
// 2 i for the chosen answer of pair i, and 2 i + 1 for its rejected one.

#include "ends/dpo.hpp"

#include "troupe/lm/dpo.hpp"
#include "troupe/lm/packed_batch.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::lm {

Example pack_pairs(const std::vector<PreferencePair>& pairs, double beta) {
  std::vector<Example> samples;
  std::vector<double> reference;
  std::vector<int64_t> answers;
  for (const PreferencePair& pair : pairs) {
    for (const Example& sample : {pair.chosen, pair.rejected}) {
      const auto labels = sum(sample.target.tensor() != ignore_index).item<int64_t>();
      answers.insert(answers.end(), labels, std::ssize(samples));
      samples.push_back(sample);
    }
    reference.push_back(pair.reference_log_odds);
  }
  PackedBatch packed = PackedBatch::pack(samples);
  packed.gives_log_probabilities = true;
  return {packed.to_batch(), {tensor(answers), tensor(reference), beta}};
}

Tensor log_odds(const Tensor& log_probabilities, const Batch& target) {
  const Tensor terms = log_probabilities.to(DType::f64);
  const int64_t pairs = target[1].tensor().numel();
  const Tensor sums =
      scatter_add(zeros({2 * pairs}, terms.options()), 0, target[0].tensor(), terms);
  const Tensors answers = unbind(sums.view({pairs, 2}), 1);
  return answers[0] - answers[1];
}

Loss preference_loss(const Batch& log_probabilities, const Batch& target) {
  const Tensor margins =
      target[2].real() * (log_odds(log_probabilities.tensor(), target) - target[1].tensor());
  return {sum(softplus(-margins)),
          margins.numel(),
          {{"reward_margin", sum(margins.detach())}, {"reward_accuracy", sum(margins > 0)}}};
}

}  // namespace troupe::lm
