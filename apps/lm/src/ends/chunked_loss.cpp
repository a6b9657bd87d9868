// Cross-entropy in chunks of rows. Logits are a vocabulary wide, so the logits of a long microbatch
// would dwarf all its other activations.
//
// Every chunk but the last runs its backward pass at once, and keeps only the gradient of its
// hidden states. So a frozen head costs no more arithmetic than it would in one piece. A trained
// head's gradient is too large to keep for each microbatch, and needs that chunk's logits a second
// time.

#include "ends/chunked_loss.hpp"

#include <algorithm>

#include "troupe/lm/models.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe::lm {
namespace {

using autograd::Gradient;

struct Chunk {
  Tensor hidden, labels;
  LogitsFunction logits;
  Reduce reduce = Reduce::sum;
  Precision precision = current_precision();

  /// Computes the loss, and passes the gradients of `scale` times the loss to `sink`.
  Tensor differentiate(const Tensor& input, const Operand& scale,
                       const autograd::LeafSink& sink) const {
    const GradMode recording(true);
    const UsePrecision as_in_forward(precision);
    const Tensor loss = cross_entropy(logits(input), labels, reduce);
    autograd::backward({autograd::gradient_edge(loss)}, {full(loss.shape(), scale, loss.options())},
                       {.sink = sink});
    return loss.detach();
  }

  Gradient recomputed(const Tensor& parameter, const Tensor& scale) const {
    return Gradient([*this, parameter, scale](const Tensor& sum, bool accumulate) {
      differentiate(hidden, scale, [&](const Tensor& leaf, const Gradient& gradient) {
        if (leaf.is(parameter)) gradient.write(sum, std::exchange(accumulate, true));
      });
    });
  }
};

Tensor loss_without_logits(const Tensor& hidden, const Tensor& labels, const LogitsFunction& logits,
                           const Tensors& parameters) {
  Tensors inputs = parameters;
  inputs.push_back(hidden);
  if (!autograd::is_recorded(inputs)) return cross_entropy(logits(hidden), labels, Reduce::sum);

  const Chunk chunk{hidden.detach(), labels, logits};
  Tensors leaves = parameters;
  leaves.push_back(hidden.detach().requires_grad_(hidden.requires_grad()));
  Tensors kept(leaves.size());  // The gradients that are no larger than the hidden states.
  const auto keep = [&](const Tensor& leaf, const Gradient& gradient) {
    if (leaf.numel() > hidden.numel()) return;
    const auto found = std::ranges::find_if(leaves, [&](const Tensor& x) { return x.is(leaf); });
    Tensor& sum = kept.at(found - leaves.begin());
    const bool is_first = !sum.defined();
    if (is_first) sum = empty(leaf.shape(), leaf.options());
    gradient.write(sum, !is_first);
  };
  const Tensor loss = chunk.differentiate(leaves.back(), 1, keep);

  const auto backward = [chunk, parameters, kept](const Tensor& grad, autograd::Needs needs) {
    autograd::Gradients gradients(kept.size());
    for (size_t i = 0; i < kept.size(); ++i) {
      if (!needs[i]) continue;
      gradients[i] =
          kept[i].defined() ? Gradient(kept[i] * grad) : chunk.recomputed(parameters.at(i), grad);
    }
    return gradients;
  };
  return autograd::record("chunked_cross_entropy", inputs, loss, backward);
}

/// The rows' weights in the loss are not known yet, so the backward pass makes the logits again.
Tensor row_losses_without_logits(const Tensor& hidden, const Tensor& labels,
                                 const LogitsFunction& logits, const Tensors& parameters) {
  const Chunk chunk{hidden.detach(), labels, logits, Reduce::none};
  const Tensor losses = [&] {
    const NoGrad no_grad;
    return cross_entropy(logits(hidden), labels, Reduce::none);
  }();
  const auto backward = [chunk, parameters](const Tensor& grad, autograd::Needs needs) {
    autograd::Gradients gradients(parameters.size() + 1);
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (needs[i]) gradients[i] = chunk.recomputed(parameters[i], grad);
    }
    if (!needs[parameters.size()]) return gradients;
    const Tensor input = chunk.hidden.detach().requires_grad_();
    const Tensor sum = empty(input.shape(), input.options());
    bool accumulate = false;
    chunk.differentiate(input, grad, [&](const Tensor& leaf, const Gradient& gradient) {
      if (leaf.is(input)) gradient.write(sum, std::exchange(accumulate, true));
    });
    gradients.back() = sum;
    return gradients;
  };
  Tensors inputs = parameters;
  inputs.push_back(hidden);
  return autograd::record("chunked_log_probabilities", inputs, losses, backward);
}

}  // namespace

Tensor chunked_log_probabilities(const Tensor& hidden, const Tensor& labels,
                                 const LogitsFunction& logits, const Tensors& parameters,
                                 int64_t chunk_rows) {
  const int64_t count = std::max<int64_t>((hidden.size(0) + chunk_rows - 1) / chunk_rows, 1);
  const Tensors rows = chunk(hidden, count);
  const Tensors targets = chunk(labels, count);
  Tensors losses;
  for (size_t i = 0; i + 1 < rows.size(); ++i) {
    losses.push_back(row_losses_without_logits(rows[i], targets[i], logits, parameters));
  }
  losses.push_back(cross_entropy(logits(rows.back()), targets.back(), Reduce::none));
  return -cat(losses);
}

Tensor chunked_cross_entropy(const Tensor& hidden, const Tensor& labels,
                             const LogitsFunction& logits, const Tensors& parameters,
                             int64_t chunk_rows) {
  const int64_t count = (hidden.size(0) + chunk_rows - 1) / chunk_rows;
  if (count <= 1) return cross_entropy(logits(hidden), labels, Reduce::sum);
  const Tensors rows = chunk(hidden, count);
  const Tensors targets = chunk(labels, count);
  Tensors losses;
  for (int64_t i = 0; i + 1 < count; ++i) {
    losses.push_back(loss_without_logits(rows[i], targets[i], logits, parameters));
  }
  losses.push_back(cross_entropy(logits(rows.back()), targets.back(), Reduce::sum));
  return sum(stack(losses));
}

int64_t logit_chunk_rows(int64_t vocabulary, Device device) {
  constexpr int64_t fewest_rows = 256;
  const int64_t elements = device.is_cpu() ? 1 << 24 : 1 << 28;
  return std::max(elements / vocabulary, fewest_rows);
}

}  // namespace troupe::lm
