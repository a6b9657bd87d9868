#include "layers/experts.hpp"

#include "troupe/tensor/ops.hpp"

namespace troupe::lm {

Tensor load_balancing_loss(const Tensor& tally, int64_t rows) {
  const Tensors means = unbind(tally / rows);
  return sum(means[0] * means[1]) * tally.size(1);
}

Tensor ExpertsLayer::apply(const Tensor& x, const Layout& /*layout*/) {
  const Tensor tokens = norm_before_(x).flatten(0, 1);
  const Tensor scores = router_(tokens);
  const Tensor probabilities = softmax(scores.to(promote(scores.dtype(), DType::f32)));
  const Tensor choices = top_k_indices(probabilities, routing_.chosen);
  Tensor shares = gather(probabilities, 1, choices);
  if (routing_.normalized) shares = shares / sum(shares, 1, true);
  const Groups experts = sort_into_groups(choices, routing_.router.out);
  if (keeps_tally_) add_to_tally(probabilities, experts);

  const Tensor rows = index_select(tokens, 0, experts.choosers);
  Tensors inner;
  for (const Projection* input : inputs_) inner.push_back(input->by_expert(rows, experts));
  // The output is linear, so a share may weigh its input, which is narrower than its result.
  const Tensor weighed = activate_inner(activate_, inner, spec_.gated) *
                         index_select(shares.view({-1, 1}), 0, experts.choices);
  const Tensor terms = output_.by_expert(weighed, experts).to(shares.dtype());
  const Tensor mixed = scatter_add(zeros(tokens.shape(), terms.options()), 0,
                                   experts.choosers.unsqueeze(1).expand(terms.shape()), terms);
  return x + dropout(norm_after_(mixed.view(x.shape())), dropout_, is_training());
}

void ExpertsLayer::add_to_tally(const Tensor& probabilities, const Groups& experts) {
  Tensor tally = pop(router_tally);
  if (is_training()) {
    const Tensor starts = cat({zeros({1}, experts.ends.options()), experts.ends.slice(0, 0, -1)});
    const Tensor own =
        stack({(experts.ends - starts).to(probabilities.dtype()), sum(probabilities, 0)});
    tally = tally.defined() ? tally + own : own;
  }
  stash(router_tally, tally);
}

}  // namespace troupe::lm
