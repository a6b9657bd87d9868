#include "troupe/tensor/recurrence.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>

#include <fmt/ranges.h>

#include "ops/operand_types.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe {
namespace {

using autograd::Gradients;
using autograd::Needs;
using autograd::Saved;

/// The lengths of all the sequences of `x` [batch, time, ...].
std::vector<int64_t> sequences_of(std::string_view name, const Tensor& x,
                                  const std::vector<int64_t>& lengths) {
  if (lengths.empty()) return std::vector(x.size(0), x.size(1));
  const auto fits = [&](int64_t length) { return length > 0 && length <= x.size(1); };
  if (x.size(0) != 1 || !std::ranges::all_of(lengths, fits) ||
      std::reduce(lengths.begin(), lengths.end()) != x.size(1)) {
    throw ShapeError("{}: {} is not one row of sequences of the lengths {}", name, x.shape(),
                     fmt::join(lengths, ", "));
  }
  return lengths;
}

// -- The delta rule, composed --------------------------------------------------------------------

/// The inverse of I + `lower`, which is strictly lower triangular and a power of two wide. Each
/// round joins the inverses of two neighbouring blocks on the diagonal. A power series would be
/// shorter, but its terms grow vast where keys are alike.
Tensor inverse_of_unit_lower(const Tensor& lower) {
  const Tensor positions = arange(lower.size(-1), lower.device());
  const auto in_one_block = [&](int64_t size) {
    const Tensor block = floor(positions / size);
    return block.unsqueeze(1) == block;
  };
  Tensor inverse = eye(lower.size(-1), lower.options()).expand(lower.shape());
  for (int64_t size = 1; size < lower.size(-1); size *= 2) {
    const Tensor joining = where(in_one_block(2 * size) != in_one_block(size), lower, 0);
    inverse = inverse - matmul(matmul(inverse, joining), inverse);
  }
  return inverse;
}

/// Products within chunks of time, and a loop that carries the state from one chunk to the next.
/// The inputs are of one type, and `state` is defined.
Tensor chunked_delta_rule(const DeltaRuleInputs& inputs, Tensor& state) {
  const UsePrecision exact(Precision::fp32);
  const Shape shape = inputs.value.shape();
  const auto size = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::min<int64_t>(shape[1], 64)));
  const int64_t chunks = (shape[1] + size - 1) / size;
  // To [batch, heads, chunks, size, width]. The steps that pad the last chunk change nothing.
  const auto in_chunks = [&](const Tensor& x) {
    const Tensor padding =
        zeros({shape[0], chunks * size - shape[1], x.size(2), x.size(3)}, x.options());
    return cat({x, padding}, 1)
        .transpose(1, 2)
        .unsqueeze(2)
        .expand({-1, -1, shape[2] / x.size(2), -1, -1})
        .reshape({shape[0], shape[2], chunks, size, x.size(3)});
  };
  const Tensor query = in_chunks(inputs.query);
  const Tensor key = in_chunks(inputs.key);
  const Tensor strength = in_chunks(inputs.strength.unsqueeze(3));
  const Tensor is_past = tril(ones({size, size}, {DType::boolean, key.device()}));

  // The logarithm of the decay from the start of a chunk to each of its steps.
  const Tensor since = matmul(is_past.to(key.dtype()), in_chunks(inputs.log_decay.unsqueeze(3)));
  const Tensor total = since.narrow(3, size - 1, 1);
  const Tensor between =
      exp(where(is_past, since - since.transpose(), -std::numeric_limits<double>::infinity()));
  const Tensor writes = key * strength;
  const Tensor solve = inverse_of_unit_lower(tril(matmul(writes, key.transpose()) * between, -1));

  const Tensors values = unbind(matmul(solve, in_chunks(inputs.value) * strength), 2);
  const Tensors recalls = unbind(matmul(solve, writes * exp(since)), 2);
  const Tensors scores = unbind(matmul(query, key.transpose()) * between, 2);
  const Tensors queries = unbind(query * exp(since), 2);
  const Tensors keys = unbind(key * exp(total - since), 2);
  const Tensors decays = unbind(exp(total), 2);
  Tensors results;
  for (int64_t i = 0; i < chunks; ++i) {
    const Tensor deltas = values[i] - matmul(recalls[i], state);
    results.push_back(matmul(queries[i], state) + matmul(scores[i], deltas));
    state = state * decays[i] + matmul(keys[i].transpose(), deltas);
  }
  return cat(results, 2).narrow(2, 0, shape[1]).transpose(1, 2);
}

// -- The delta rule's arguments ------------------------------------------------------------------

DeltaRuleInputs each_input(const DeltaRuleInputs& x, const auto& change) {
  return {change(x.query), change(x.key), change(x.value), change(x.log_decay), change(x.strength)};
}

/// `x` in the type that the state has.
DeltaRuleInputs checked_inputs(const DeltaRuleInputs& x) {
  const auto& [query, key, value, log_decay, strength] = x;
  if (key.rank() != 4 || value.rank() != 4 || query.shape() != key.shape() ||
      key.shape().slice(0, 2) != value.shape().slice(0, 2) || key.numel() == 0 ||
      value.numel() == 0 || value.size(2) % key.size(2) != 0 ||
      log_decay.shape() != value.shape().slice(0, 3) || strength.shape() != log_decay.shape()) {
    throw ShapeError(
        "gated_delta_rule: query {}, key {}, value {}, log_decay {} and strength {} are empty, or "
        "do not fit as (batch, time, heads, ...)",
        query.shape(), key.shape(), value.shape(), log_decay.shape(), strength.shape());
  }
  return each_input(x, [&](const Tensor& input) {
    expect_floating("gated_delta_rule", input);
    expect_same_device("gated_delta_rule", x.value, input);
    return input.to(compute_type(x.value.dtype()));
  });
}

Shape state_shape(const DeltaRuleInputs& x) {
  return {x.value.size(0), x.value.size(2), x.key.size(3), x.value.size(3)};
}

/// The kernel's arguments, with room for what it writes.
DeltaRuleArgs kernel_arguments(const DeltaRuleInputs& inputs, std::vector<int64_t> lengths) {
  const DeltaRuleInputs rows =
      each_input(inputs, [](const Tensor& x) { return x.detach().contiguous().flatten(0, 1); });
  return {.query = rows.query,
          .key = rows.key,
          .value = rows.value,
          .decay = exp(rows.log_decay),
          .strength = rows.strength,
          .errors = empty_like(rows.value),
          .lengths = std::move(lengths)};
}

Tensor fused_delta_rule(RecurrenceKernels* kernels, const DeltaRuleInputs& x,
                        std::vector<int64_t> lengths) {
  const DeltaRuleArgs args = kernel_arguments(x, std::move(lengths));
  const Tensor out = empty_like(x.value);
  kernels->delta_rule(args, out.flatten(0, 1));
  const std::array inputs{Saved(args.query), Saved(args.key), Saved(args.value),
                          Saved(args.strength)};
  const auto backward = [kernels, args, inputs](const Tensor& grad, Needs) -> Gradients {
    for (const Saved& input : inputs) static_cast<void>(*input);  // Throws if it has changed.
    const Shape by_head = grad.shape().slice(0, 3);
    const Shape by_key{by_head[0], by_head[1], by_head[2], args.key.size(2)};
    const DeltaRuleInputs grads{empty(by_key, grad.options()), empty(by_key, grad.options()),
                                empty_like(grad), empty(by_head, grad.options()),
                                empty(by_head, grad.options())};
    kernels->delta_rule_backward(
        args, grad.contiguous().flatten(0, 1),
        each_input(grads, [](const Tensor& g) { return g.flatten(0, 1); }));
    const auto shared = [&](const Tensor& g) {
      if (args.key.size(1) == g.size(2)) return g;
      return sum(g.view({g.size(0), g.size(1), args.key.size(1), -1, g.size(3)}), 3);
    };
    return {shared(grads.query), shared(grads.key), grads.value, grads.log_decay, grads.strength};
  };
  return autograd::record("gated_delta_rule", {x.query, x.key, x.value, x.log_decay, x.strength},
                          out, backward);
}

// -- The convolution -----------------------------------------------------------------------------

/// Calls `visit(delay, earlier, later)` for each tap and sequence. The last two give the rows of a
/// [batch * time, channels] that lie `delay` steps apart.
void each_delay(const std::vector<int64_t>& lengths, int64_t taps, const auto& visit) {
  for (int64_t first = 0; const int64_t length : lengths) {
    for (int64_t delay = 0; delay < std::min(taps, length); ++delay) {
      visit(
          delay, [&](const Tensor& x) { return x.narrow(0, first, length - delay); },
          [&](const Tensor& x) { return x.narrow(0, first + delay, length - delay); });
    }
    first += length;
  }
}

/// `x` [rows, channels] through `taps` [size, channels]; or, in `reverse`, through their adjoint.
Tensor filtered(const Tensor& x, const Tensor& taps, const std::vector<int64_t>& lengths,
                bool reverse) {
  Tensor out = empty_like(x);
  if (RecurrenceKernels* kernels = backend(x.device()).recurrence_kernels(x.dtype())) {
    kernels->causal_filter({x, taps, lengths, reverse}, out);
    return out;
  }
  out.copy_(0);
  each_delay(lengths, taps.size(0), [&](int64_t delay, const auto& earlier, const auto& later) {
    (reverse ? earlier(out) : later(out)) += (reverse ? later(x) : earlier(x)) * taps[-1 - delay];
  });
  return out;
}

}  // namespace

Tensor causal_convolution(const Tensor& x, const Tensor& taps,
                          const std::vector<int64_t>& lengths) {
  if (x.rank() != 3 || taps.rank() != 2 || taps.size(0) != x.size(2)) {
    throw ShapeError(
        "causal_convolution: {} is not (batch, time, channels) with {} as (channels, size)",
        x.shape(), taps.shape());
  }
  expect_floating("causal_convolution", x);
  expect_same_device("causal_convolution", x, taps);
  const DType wide = compute_type(x.dtype());
  const auto rows_of = [wide](const Tensor& y) {
    return y.detach().to(wide).contiguous().flatten(0, 1);
  };
  const std::vector<int64_t> sequences = sequences_of("causal_convolution", x, lengths);
  const Tensor by_tap = taps.detach().to(wide).transpose().clone();
  const Tensor rows = rows_of(x);
  const auto backward = [=, rows = Saved(taps.requires_grad() ? rows : Tensor())](
                            const Tensor& grad, Needs needs) {
    const Tensor g = rows_of(grad);
    Gradients gradients(2);
    if (needs[0]) gradients[0] = filtered(g, by_tap, sequences, true).view(grad.shape());
    if (needs[1]) {
      const Tensor sums = zeros_like(by_tap);
      each_delay(sequences, sums.size(0),
                 [&](int64_t delay, const auto& earlier, const auto& later) {
                   sums[-1 - delay] += sum(earlier(*rows) * later(g), 0);
                 });
      gradients[1] = sums.transpose();
    }
    return gradients;
  };
  return autograd::record("causal_convolution", {x, taps},
                          filtered(rows, by_tap, sequences, false).view(x.shape()).to(x.dtype()),
                          backward);
}

Tensor gated_delta_rule(const DeltaRuleInputs& inputs, const std::vector<int64_t>& lengths) {
  const DeltaRuleInputs x = checked_inputs(inputs);
  std::vector<int64_t> sequences = sequences_of("gated_delta_rule", x.value, lengths);
  if (RecurrenceKernels* kernels = backend(x.value.device()).recurrence_kernels(x.value.dtype())) {
    return fused_delta_rule(kernels, x, std::move(sequences)).to(inputs.value.dtype());
  }
  Tensors results;
  for (int64_t first = 0;
       const int64_t length : lengths.empty() ? std::vector{x.value.size(1)} : lengths) {
    Tensor state = zeros(state_shape(x), x.value.options());
    results.push_back(chunked_delta_rule(
        each_input(x, [&](const Tensor& input) { return input.narrow(1, first, length); }), state));
    first += length;
  }
  return cat(results, 1).to(inputs.value.dtype());
}

Tensor continue_delta_rule(const DeltaRuleInputs& inputs, Tensor& state) {
  const NoGrad no_grad;
  const DeltaRuleInputs x = checked_inputs(inputs);
  if (state.defined() && state.shape() != state_shape(x)) {
    throw ShapeError("continue_delta_rule: the state is {}, not {}", state.shape(), state_shape(x));
  }
  state = empty(state_shape(x), x.value.options()).copy_(state.defined() ? Operand(state) : 0);
  RecurrenceKernels* kernels = backend(x.value.device()).recurrence_kernels(x.value.dtype());
  if (kernels == nullptr) return chunked_delta_rule(x, state).to(inputs.value.dtype());
  DeltaRuleArgs args = kernel_arguments(x, sequences_of("continue_delta_rule", x.value, {}));
  args.state = state;
  const Tensor out = empty_like(x.value);
  kernels->delta_rule(args, out.flatten(0, 1));
  return out.to(inputs.value.dtype());
}

}  // namespace troupe
