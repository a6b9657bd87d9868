#pragma once

// Work that passes through every f32 and bf16 kernel of the CPU, with the checksums of its results.
// They are the same on every processor. A change to a kernel's order of operations changes them,
// and then they are recorded anew. This needs no GoogleTest, so that tests/neon can build it too.

#include <functional>
#include <string>
#include <vector>

#include "troupe/tensor/checksum.hpp"
#include "troupe/tensor/groups.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/optim.hpp"
#include "troupe/tensor/quantize.hpp"
#include "troupe/tensor/recurrence.hpp"
#include "troupe/tensor/transformer.hpp"

namespace troupe::test::digests {

inline Tensor leaf(const Shape& shape) { return (randn(shape) / 4).requires_grad_(); }

/// The result, and the leaves after a step of AdamW on their gradients.
inline Tensors trained(const Tensor& result, const Tensors& leaves) {
  result.backward(randn(result.shape()));
  optim::Optimizer(leaves, optim::AdamW{.lr = 0.1}).step();
  Tensors all{result};
  for (const Tensor& x : leaves)
    all.insert(all.end(), {x, x.grad(), optim::sum_of_squares(x.grad())});
  return all;
}

inline Tensors products() {
  const Tensors in{leaf({101, 531}), leaf({531, 139}), leaf({139}), leaf({7, 139})};
  Tensors all = trained(linear(affine(in[0], in[1], in[2]), in[3]), in);
  const NoGrad no_grad;
  all.push_back(linear(in[0].slice(0, 0, 1).slice(1, 3), in[0].slice(1, 3)));
  all.push_back(affine(in[0].slice(0, 0, 1).slice(1, 3), in[1].slice(0, 3)));
  return all;
}

inline Tensors products_in_bf16() {
  const UsePrecision bf16(Precision::bf16);
  return products();
}

/// A weight of `dtype` with random levels, and scales or values near 1.
inline Tensor stored_weight(int64_t rows, int64_t columns, DType dtype) {
  if (!is_quantized(dtype)) return randn({rows, columns}).to(dtype);
  const int64_t blocks = columns / quantization_block;
  const Tensor bytes = randint(0, 256, {rows, blocks, size_of(dtype)}).to(DType::u8);
  bytes.select(2, 1).copy_(0x3C);
  return {bytes.storage(), dtype, {rows, blocks}, {blocks, 1}};
}

inline Tensors stored_weights() {
  Tensors all;
  for (const DType dtype : {DType::bf16, DType::f16, DType::q8, DType::q4}) {
    const Tensor weight = stored_weight(76, 288, dtype);
    for (const int64_t rows : {1, 13}) {
      const Tensor x = leaf({rows, 288});
      for (const Tensor& result : trained(linear(x, weight), {x})) all.push_back(result);
    }
  }
  all.push_back(randn({1001}).to(DType::bf16));
  return all;
}

inline Tensors transformer() {
  const Tensors in{leaf({2, 77, 4, 24}), leaf({2, 77, 2, 24}), leaf({2, 77, 2, 20}), leaf({80}),
                   leaf({80})};
  const Tensor angles = 100 * rand({77, 12});
  const auto heads = [&](const Tensor& x) {
    return rotate_pairs(x, cos(angles), sin(angles)).transpose(1, 2);
  };
  const Tensor mixed =
      attention(heads(in[0]), heads(in[1]), in[2].transpose(1, 2), {.causal = true, .dropout = 0.1})
          .transpose(1, 2)
          .flatten(2);
  const Tensor logits = swiglu(layer_norm(mixed, in[3], in[4]), rms_norm(mixed, in[3]));
  return trained(cross_entropy(logits, randint(0, 80, {2, 77}), Reduce::none), in);
}

// One use of a tensor per statement, since compilers evaluate operands in different orders, and
// gradients add in the order of their uses.
inline Tensors functions_and_sums() {
  const Tensor x = leaf({131, 509});
  Tensor y = log(abs(x) + 1e-3);
  for (const auto function : {gelu, gelu_tanh, softplus, tanh, sigmoid, sin})
    y = y + function(12 * x);
  Tensor result = sum(softmax(y), 0);
  result = result + sum(y, 0);
  return trained(result * sum(y), {x});
}

inline Tensors images() {
  const Tensors in{leaf({5, 6, 19, 29}), leaf({14, 3, 3, 3}), leaf({14}), leaf({14, 5, 3, 2})};
  const Tensor features = batch_norm(conv2d(in[0], in[1], {}, {.padding = 1, .groups = 2}), in[2]);
  return trained(conv_transpose2d(max_pool2d(features, 2), in[3], {}, {.stride = 2}), in);
}

inline Tensors experts_and_recurrence() {
  const Tensors in{leaf({70, 40}), leaf({9L * 148, 40}), leaf({148, 3}), leaf({1, 140, 1, 37}),
                   leaf({1, 140, 4})};
  const Groups groups = sort_into_groups(top_k_indices(in[0].slice(1, 0, 9), 2), 9);
  const Tensor mixed = grouped_linear(index_select(in[0], 0, groups.choosers), in[1], groups);
  const std::vector<int64_t> lengths{99, 41};
  const Tensor values =
      causal_convolution(mixed.unsqueeze(0), in[2], lengths).view({1, 140, 4, 37});
  return trained(
      gated_delta_rule({in[3], in[3] / 2, values, -square(in[4]), sigmoid(in[4])}, lengths), in);
}

inline Tensors orders_and_muon() {
  const Tensor x = leaf({67, 1031});
  Tensors all = trained(cumsum(sort(cumsum(x, 0)).values, 1), {x});
  optim::Optimizer({x}, optim::Muon{.lr = 0.1}).step();
  all.push_back(multinomial(abs(x), 9));
  all.push_back(multinomial(abs(x), 9, true));
  return all;
}

struct Workload {
  const char* name;
  Tensors (*run)();
  const char* expected;

  std::string digest() const {
    const UseRandomKey key(1);
    Checksum checksum;
    for (const Tensor& result : run()) checksum.add(result.detach());
    return checksum.text();
  }
};

inline const std::vector<Workload> workloads{
    {"products", products, "21ad8c8b4be4e018"},
    {"products in bf16", products_in_bf16, "8fc70364ca68dce2"},
    {"stored weights", stored_weights, "b20f7c3b30427035"},
    {"transformer", transformer, "b854f260eaf9762f"},
    {"functions and sums", functions_and_sums, "6c12c46dd13bfbc2"},
    {"images", images, "778271ad1f703819"},
    {"experts and recurrence", experts_and_recurrence, "83e85fbb5bb4e3de"},
    {"orders and Muon", orders_and_muon, "33b2037a29d82ce2"},
};

}  // namespace troupe::test::digests
