// Every operation against PyTorch and against finite differences.
//
// A row of the table is a PyTorch expression and its equal in Troupe. After adding or changing one,
// run tests/reference/make_ops.py, which reads the expressions from this file.

#include "troupe/tensor/ops.hpp"

#include <algorithm>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "reference.hpp"
#include "support/devices.hpp"
#include "support/expect.hpp"

namespace troupe::test {
namespace {

enum class Layout : uint8_t { contiguous, column_major, spaced };

/// A copy of `x` with other strides.
Tensor laid_out(const Tensor& x, Layout layout) {
  if (layout == Layout::contiguous) return x.clone();
  if (layout == Layout::spaced) return stack({zeros_like(x), x}, -1).select(-1, 1);
  Dims reversed;
  for (int d = x.rank() - 1; d >= 0; --d) reversed.push_back(d);
  return x.permute(reversed).clone().permute(reversed);
}

struct Row {
  std::string pytorch;
  std::function<Tensor()> troupe;
};

class Table {
 public:
  explicit Table(DType dtype, Layout layout = Layout::contiguous, Device device = test_device())
      : dtype_(dtype), layout_(layout), device_(device) {}

  std::vector<Row> rows() const;
  /// The floating-point inputs.
  const std::map<std::string, Tensor>& leaves() const { return leaves_; }

 private:
  Tensor input(const std::string& name) {
    const Tensor stored = reference("input/" + name).to(device_);
    if (!is_floating(stored.dtype())) return laid_out(stored, layout_);
    return leaves_[name] = laid_out(stored.to(dtype_), layout_).requires_grad_();
  }

  DType dtype_;
  Layout layout_;
  Device device_;
  std::map<std::string, Tensor> leaves_;

 public:
  Tensor x = input("x");                // [3, 5, 7]
  Tensor y = input("y");                // [3, 5, 7]
  Tensor positive = input("positive");  // [3, 5, 7]
  Tensor row = input("row");            // [7]
  Tensor shift = input("shift");        // [7]
  Tensor column = input("column");      // [5, 1]
  Tensor scalar = input("scalar");      // []
  Tensor kinks = input("kinks");        // [3, 5]: zeros and ties, where derivatives jump
  Tensor weight = input("weight");      // [9, 7]
  Tensor bias = input("bias");          // [9]
  Tensor matrices = input("matrices");  // [2, 1, 7, 3]
  Tensor q = input("q");                // [2, 3, 5, 3]
  Tensor k = input("k");                // [2, 3, 7, 3]
  Tensor v = input("v");                // [2, 3, 7, 5]
  Tensor mask = input("mask");          // bool [5, 7], with one row all false
  Tensor counts = input("counts");      // i64 [5, 7], from -4 to 4
  Tensor ids = input("ids");            // i64 [3, 5], below 7
  Tensor picks = input("picks");        // i64 [3, 4, 5], below 3
  Tensor targets = input("targets");    // i64 [3, 5], below 7 or ignored
};

std::vector<Row> Table::rows() const {
  return {
      // Arithmetic
      {"x + y", [&] { return x + y; }},
      {"row + column", [&] { return row + column; }},
      {"x - column", [&] { return x - column; }},
      {"2 - x", [&] { return 2 - x; }},
      {"x * row", [&] { return x * row; }},
      {"row * row", [&] { return row * row; }},
      {"scalar * x", [&] { return scalar * x; }},
      {"row * counts", [&] { return row * counts; }},
      {"row / positive", [&] { return row / positive; }},
      {"counts / 3", [&] { return counts / 3; }},
      {"counts * counts - counts + 1", [&] { return counts * counts - counts + 1; }},
      {"positive**row", [&] { return pow(positive, row); }},
      {"x**3", [&] { return pow(x, 3); }},
      {"2**row", [&] { return pow(2, row); }},
      {"x.maximum(row)", [&] { return maximum(x, row); }},
      {"x.minimum(column)", [&] { return minimum(x, column); }},
      {"x.clamp(-0.5, 1)", [&] { return clamp(x, -0.5, 1); }},
      {"x.clamp(row, column)", [&] { return clamp(x, row, column); }},
      {"counts.clamp(-1, 2)", [&] { return clamp(counts, -1, 2); }},
      {"torch.where(mask, x, row)", [&] { return where(mask, x, row); }},
      {"x.masked_fill(mask, 3)", [&] { return masked_fill(x, mask, 3); }},
      {"x.masked_fill(mask, scalar)", [&] { return masked_fill(x, mask, scalar); }},

      // Functions of one operand
      {"-x", [&] { return -x; }},
      {"x.sign()", [&] { return sign(x); }},
      {"x.abs()", [&] { return abs(x); }},
      {"counts.abs() + counts.sign()", [&] { return abs(counts) + sign(counts); }},
      {"x.square()", [&] { return square(x); }},
      {"x.floor()", [&] { return floor(x); }},
      {"positive.sqrt()", [&] { return sqrt(positive); }},
      {"positive.rsqrt()", [&] { return rsqrt(positive); }},
      {"x.exp()", [&] { return exp(x); }},
      {"counts.exp()", [&] { return exp(counts); }},
      {"positive.log()", [&] { return log(positive); }},
      {"positive.log1p()", [&] { return log1p(positive); }},
      {"x.sin()", [&] { return sin(x); }},
      {"x.cos()", [&] { return cos(x); }},
      {"x.erf()", [&] { return erf(x); }},
      {"x.tanh()", [&] { return tanh(x); }},
      {"x.sigmoid()", [&] { return sigmoid(x); }},
      {"x.relu()", [&] { return relu(x); }},
      {"F.leaky_relu(x)", [&] { return leaky_relu(x); }},
      {"F.leaky_relu(x, 0.3)", [&] { return leaky_relu(x, 0.3); }},
      {"F.silu(x)", [&] { return silu(x); }},
      {"F.softplus(x)", [&] { return softplus(x); }},
      {"F.gelu(x)", [&] { return gelu(x); }},
      {"F.gelu(x, approximate='tanh')", [&] { return gelu_tanh(x); }},

      // Comparisons and logic
      {"counts == 1", [&] { return counts == 1; }},
      {"kinks != 0", [&] { return kinks != 0; }},
      {"kinks < kinks[0]", [&] { return kinks < kinks[0]; }},
      {"kinks <= kinks[0]", [&] { return kinks <= kinks[0]; }},
      {"counts > 1", [&] { return counts > 1; }},
      {"counts >= 1", [&] { return counts >= 1; }},
      {"mask.logical_and(counts)", [&] { return logical_and(mask, counts); }},
      {"mask.logical_or(x > 0)", [&] { return logical_or(mask, x > 0); }},
      {"counts.logical_not()", [&] { return logical_not(counts); }},
      {"kinks.log().isnan()", [&] { return isnan(log(kinks)); }},
      {"kinks.log().isfinite()", [&] { return isfinite(log(kinks)); }},

      // Where there is no derivative, the choice of gradient is PyTorch's.
      {"kinks.abs()", [&] { return abs(kinks); }},
      {"kinks.relu()", [&] { return relu(kinks); }},
      {"F.leaky_relu(kinks)", [&] { return leaky_relu(kinks); }},
      {"kinks.maximum(kinks[0])", [&] { return maximum(kinks, kinks[0]); }},
      {"kinks.minimum(kinks[0])", [&] { return minimum(kinks, kinks[0]); }},
      {"kinks.relu() ** kinks[2].relu()", [&] { return pow(relu(kinks), relu(kinks[2])); }},
      {"kinks.amax(1)", [&] { return max(kinks, 1); }},
      {"kinks.amin()", [&] { return min(kinks); }},
      {"kinks.argmax(1)", [&] { return argmax(kinks, 1); }},
      {"kinks.norm(dim=1)", [&] { return norm(kinks, 1); }},
      {"kinks.std(1)", [&] { return stddev(kinks, 1); }},

      // Reductions
      {"x.sum()", [&] { return sum(x); }},
      {"x.sum(1)", [&] { return sum(x, 1); }},
      {"x.sum((0, -1), True)", [&] { return sum(x, {0, -1}, true); }},
      {"scalar.sum()", [&] { return sum(scalar); }},
      {"counts.sum(0)", [&] { return sum(counts, 0); }},
      {"mask.sum(1)", [&] { return sum(mask, 1); }},
      {"x.sum_to_size(5, 1)", [&] { return sum_to(x, {5, 1}); }},
      {"x.mean()", [&] { return mean(x); }},
      {"x.mean((2, 0))", [&] { return mean(x, {2, 0}); }},
      {"x.var(1)", [&] { return var(x, 1); }},
      {"x.var(-1, keepdim=True, correction=0)", [&] { return var(x, -1, true, 0); }},
      {"x.std((0, 1))", [&] { return stddev(x, {0, 1}); }},
      {"x.norm()", [&] { return norm(x); }},
      {"x.norm(dim=1, keepdim=True)", [&] { return norm(x, 1, true); }},
      {"x.logsumexp(1)", [&] { return logsumexp(x, 1); }},
      {"x.amax((0, 2))", [&] { return max(x, {0, 2}); }},
      {"x.amin(1, True)", [&] { return min(x, 1, true); }},
      {"counts.amax(0)", [&] { return max(counts, 0); }},
      {"x.argmax()", [&] { return argmax(x); }},
      {"counts.argmin(0, True)", [&] { return argmin(counts, 0, true); }},
      {"mask.any(1)", [&] { return any(mask, 1); }},
      {"kinks.all(1, True)", [&] { return all(kinks, 1, true); }},

      // Views and copies
      {"x.reshape(5, -1)", [&] { return x.reshape({5, -1}); }},
      {"x.contiguous().view(7, 15)", [&] { return x.contiguous().view({7, 15}); }},
      {"x.flatten(0, 1)", [&] { return x.flatten(0, 1); }},
      {"column.unsqueeze(-2)", [&] { return column.unsqueeze(-2); }},
      {"column.squeeze(1).squeeze(0)", [&] { return column.squeeze(1).squeeze(0); }},
      {"x.permute(2, 0, 1)", [&] { return x.permute({2, 0, 1}); }},
      {"x.mT", [&] { return x.transpose(); }},
      {"column.expand(3, -1, 7)", [&] { return column.expand({3, -1, 7}); }},
      {"x[..., 1:-1:2]", [&] { return x.slice(-1, 1, -1, 2); }},
      {"x[:, -2:100]", [&] { return x.slice(1, -2, 100); }},
      {"x.narrow(1, -4, 3)", [&] { return x.narrow(1, -4, 3); }},
      {"x[1, :, -2]", [&] { return x[1].select(1, -2); }},
      {"row.clone()", [&] { return row.clone(); }},
      {"x.long()", [&] { return x.to(DType::i64); }},

      // Joining, splitting and looking up
      {"torch.cat([x[0], column, y[1]], 1)", [&] { return cat({x[0], column, y[1]}, 1); }},
      {"torch.cat([row, ids[0]])", [&] { return cat({row, ids[0]}); }},
      {"torch.stack([row, shift, row], -1)", [&] { return stack({row, shift, row}, -1); }},
      {"x.split([1, 4, 2], 2)[1]", [&] { return split(x, {1, 4, 2}, 2)[1]; }},
      {"x.tensor_split(3, -1)[1]", [&] { return chunk(x, 3, -1)[1]; }},
      {"torch.stack(x.unbind(1))", [&] { return stack(unbind(x, 1)); }},
      {"x.gather(0, picks)", [&] { return gather(x, 0, picks); }},
      {"x.gather(-1, picks)", [&] { return gather(x, -1, picks.to(DType::i32)); }},
      {"x.scatter_add(1, picks, y[:, :4, :5])",
       [&] { return scatter_add(x, 1, picks, y.slice(1, 0, 4).slice(2, 0, 5)); }},
      {"x.index_select(2, ids[0])", [&] { return index_select(x, 2, ids[0]); }},
      {"F.embedding(ids, weight)", [&] { return embedding(ids, weight); }},
      {"F.one_hot(ids, 7)", [&] { return one_hot(ids, 7); }},
      {"x.tril(-1)", [&] { return tril(x, -1); }},
      {"x.triu(2)", [&] { return triu(x, 2); }},
      {"mask.tril()", [&] { return tril(mask); }},
      {"torch.arange(9, -4, -3)", [&] { return arange(9, -4, -3, device_); }},
      {"torch.eye(3)", [&] { return eye(3, device_); }},

      // Products
      {"row @ shift", [&] { return matmul(row, shift); }},
      {"x @ row", [&] { return matmul(x, row); }},
      {"bias @ weight", [&] { return matmul(bias, weight); }},
      {"row @ matrices", [&] { return matmul(row, matrices); }},
      {"x @ weight.T", [&] { return matmul(x, weight.transpose()); }},
      {"weight @ matrices", [&] { return matmul(weight, matrices); }},
      {"x.mT @ y", [&] { return matmul(x.transpose(), y); }},
      {"x @ matrices", [&] { return matmul(x, matrices); }},
      {"column @ row[None]", [&] { return matmul(column, row.unsqueeze(0)); }},
      {"column.expand(5, 9) @ weight", [&] { return matmul(column.expand({5, 9}), weight); }},
      {"ids @ counts", [&] { return matmul(ids, counts); }},
      {"F.linear(x, weight, bias)", [&] { return linear(x, weight, bias); }},
      {"F.linear(row, weight)", [&] { return linear(row, weight); }},
      {"bias @ weight + row", [&] { return affine(bias, weight, row); }},

      // Normalization and attention
      {"x.softmax(-1)", [&] { return softmax(x); }},
      {"x.softmax(0)", [&] { return softmax(x, 0); }},
      {"x.log_softmax(1)", [&] { return log_softmax(x, 1); }},
      {"F.layer_norm(x, [7])", [&] { return layer_norm(x); }},
      {"F.layer_norm(x, [7], row, shift, 0.1)", [&] { return layer_norm(x, row, shift, 0.1); }},
      {"F.rms_norm(row, [7], eps=1e-6)", [&] { return rms_norm(row); }},
      {"F.rms_norm(x, [7], row, 0.1)", [&] { return rms_norm(x, row, 0.1); }},
      {"sdpa(q, k, v)", [&] { return attention(q, k, v); }},
      {"sdpa(q, k, v, scale=0.3)", [&] { return attention(q, k, v, {.scale = 0.3}); }},
      {"sdpa(k, k, v, is_causal=True)", [&] { return attention(k, k, v, {.causal = true}); }},
      {"sdpa(q, k, v, torch.ones_like(mask).tril(2))",
       [&] { return attention(q, k, v, {.causal = true}); }},
      {"sdpa(q, k, v, mask)", [&] { return attention(q, k, v, {.mask = mask}); }},
      {"sdpa(q, k, v, mask.tril(2))",
       [&] { return attention(q, k, v, {.causal = true, .mask = mask}); }},
      {"sdpa(q, k, v, y)", [&] { return attention(q, k, v, {.mask = y}); }},

      // Convolution. Here `v` is 2 images of 3 channels, and `x` is 3 signals of 5.
      {"F.conv1d(x, y[..., :3], row[:3])",
       [&] { return conv1d(x, y.slice(2, 0, 3), row.slice(0, 0, 3)); }},
      {"F.conv1d(x, y[0, :, None, :3], None, 2, 3, 2, 5)",
       [&] {
         return conv1d(x, y[0].slice(1, 0, 3).unsqueeze(1), {},
                       {.stride = 2, .padding = 3, .dilation = 2, .groups = 5});
       }},
      {"F.conv2d(v, q[:, :, :2], row[:2])",
       [&] { return conv2d(v, q.slice(2, 0, 2), row.slice(0, 0, 2)); }},
      {"F.conv2d(v, q[:, :, :2], None, (3, 2), (1, 2), (2, 1))",
       [&] {
         return conv2d(v, q.slice(2, 0, 2), {},
                       {.stride = {3, 2}, .padding = {1, 2}, .dilation = {2, 1}});
       }},
      {"F.conv2d(v, q.reshape(6, 1, 5, 3), row[:6], groups=3)",
       [&] { return conv2d(v, q.reshape({6, 1, 5, 3}), row.slice(0, 0, 6), {.groups = 3}); }},
      {"F.conv_transpose1d(x, q[0].transpose(0, 1), row[:3], 3, 2, 1)",
       [&] {
         return conv_transpose1d(x, q[0].transpose(0, 1), row.slice(0, 0, 3),
                                 {.stride = 3, .padding = 2, .output_padding = 1});
       }},
      {"F.conv_transpose2d(q, k[:, :, :2].transpose(0, 1), row[:2], 2)",
       [&] {
         return conv_transpose2d(q, k.slice(2, 0, 2).transpose(0, 1), row.slice(0, 0, 2),
                                 {.stride = 2});
       }},
      {"F.conv_transpose2d(q, k[0, :, None, :2], None, (2, 1), 1, (1, 0), 3, 2)",
       [&] {
         return conv_transpose2d(q, k[0].slice(1, 0, 2).unsqueeze(1), {},
                                 {.stride = {2, 1},
                                  .padding = 1,
                                  .output_padding = {1, 0},
                                  .dilation = 2,
                                  .groups = 3});
       }},

      // Pooling, resizing and batch normalization
      {"F.max_pool1d(x, 3, 2, 1)", [&] { return max_pool1d(x, 3, {.stride = 2, .padding = 1}); }},
      {"F.max_pool2d(v, 2)", [&] { return max_pool2d(v, 2); }},
      {"F.max_pool2d(v, (3, 2), (2, 1), 1)",
       [&] { return max_pool2d(v, {3, 2}, {.stride = {2, 1}, .padding = 1}); }},
      {"F.max_pool2d(kinks[None, None], 2, 1)",
       [&] { return max_pool2d(kinks.view({1, 1, 3, 5}), 2, {.stride = 1}); }},
      {"F.avg_pool1d(x, 2)", [&] { return avg_pool1d(x, 2); }},
      {"F.avg_pool2d(v, (3, 2), (2, 1), 1)",
       [&] { return avg_pool2d(v, {3, 2}, {.stride = {2, 1}, .padding = 1}); }},
      {"F.interpolate(q, scale_factor=2)", [&] { return upsample(q, {10, 6}); }},
      {"F.interpolate(v, (3, 13))", [&] { return upsample(v, {3, 13}); }},
      {"F.interpolate(q, (11, 7), mode='bilinear')",
       [&] { return upsample(q, {11, 7}, Interpolation::bilinear); }},
      {"F.interpolate(v, 3, mode='bilinear')",
       [&] { return upsample(v, 3, Interpolation::bilinear); }},
      {"F.interpolate(v, (1, 11), mode='bilinear', align_corners=True)",
       [&] { return upsample(v, {1, 11}, Interpolation::bilinear_aligned); }},
      {"F.batch_norm(v, None, None, training=True)", [&] { return batch_norm(v); }},
      {"F.batch_norm(weight, None, None, row, shift, True, eps=0.1)",
       [&] { return batch_norm(weight, row, shift, 0.1); }},
      {"F.batch_norm(x.mT, counts[0].double(), counts[1].abs().double() + 1, row, shift)",
       [&] {
         return batch_norm_with(x.transpose(), counts[0].to(x.dtype()),
                                (abs(counts[1]) + 1).to(x.dtype()), row, shift);
       }},

      // Sorting and running sums
      {"x[0].sort(0).values", [&] { return sort(x[0], 0).values; }},
      {"kinks.sort(dim=1, descending=True, stable=True).values",
       [&] { return sort(kinks, 1, true).values; }},
      {"counts.argsort(dim=0, stable=True)", [&] { return argsort(counts, 0); }},
      {"mask.argsort(stable=True)", [&] { return argsort(mask); }},
      {"q.topk(2, 1).values", [&] { return topk(q, 2, 1).values; }},
      {"weight.topk(3, largest=False).values", [&] { return topk(weight, 3, -1, false).values; }},
      {"q.cumsum(2)", [&] { return cumsum(q, 2); }},
      {"row.cumsum(-1)", [&] { return cumsum(row, -1); }},
      {"mask.cumsum(1)", [&] { return cumsum(mask, 1); }},

      // Rearranging
      {"matrices.flip(0, -1)", [&] { return flip(matrices, {0, -1}); }},
      {"kinks.roll((-7, 1), (1, 0))", [&] { return roll(kinks, {-7, 1}, {1, 0}); }},
      {"kinks.mT.roll(4)", [&] { return roll(kinks.transpose(), {4}); }},
      {"kinks.repeat(2, 1, 3)", [&] { return repeat(kinks, {2, 1, 3}); }},
      {"column.repeat(2, 3)", [&] { return repeat(column, {2, 3}); }},
      {"F.pad(kinks, (2, -1, 0, 1), value=1.5)",
       [&] { return pad(kinks, {2, -1, 0, 1}, PadMode::constant, 1.5); }},
      {"F.pad(counts, (1, 0), value=-3)",
       [&] { return pad(counts, {1, 0}, PadMode::constant, -3); }},
      {"F.pad(matrices, (2, 1, -1, 6), 'reflect')",
       [&] { return pad(matrices, {2, 1, -1, 6}, PadMode::reflect); }},
      {"F.pad(matrices, (4, -1, 0, 2), 'replicate')",
       [&] { return pad(matrices, {4, -1, 0, 2}, PadMode::replicate); }},
      {"F.pad(matrices, (3, 1, -2, 3), 'circular')",
       [&] { return pad(matrices, {3, 1, -2, 3}, PadMode::circular); }},

      // Einstein's notation
      {"torch.einsum('bhqd,bhkd->bkq', q, k)", [&] { return einsum("bhqd,bhkd->bkq", {q, k}); }},
      {"torch.einsum('...j,ij', x[0], weight)", [&] { return einsum("...j,ij", {x[0], weight}); }},
      {"torch.einsum('...ij,...jk->...ki', x, matrices)",
       [&] { return einsum("...ij,...jk->...ki", {x, matrices}); }},
      {"torch.einsum('a...b->ba', q)", [&] { return einsum("a...b->ba", {q}); }},
      {"torch.einsum('aB', kinks)", [&] { return einsum("aB", {kinks}); }},
      {"torch.einsum('aibi->iba', q)", [&] { return einsum("aibi->iba", {q}); }},
      {"torch.einsum('iii', q[0, :, :3])", [&] { return einsum("iii", {q[0].slice(1, 0, 3)}); }},
      {"torch.einsum('i, j, -> ji', row, bias, scalar)",
       [&] { return einsum("i, j, -> ji", {row, bias, scalar}); }},
      {"torch.einsum('i,j,ij,i->i', bias, row, weight, bias)",
       [&] { return einsum("i,j,ij,i->i", {bias, row, weight, bias}); }},
      {"torch.einsum('ij,ij->j', column, x[0])",
       [&] { return einsum("ij,ij->j", {column, x[0]}); }},
      {"torch.einsum('ij,kj', counts, counts)", [&] { return einsum("ij,kj", {counts, counts}); }},

      // Group norm and adaptive pooling
      {"F.group_norm(x[:2].mT, 1, row, shift)",
       [&] { return group_norm(x.slice(0, 0, 2).transpose(), 1, row, shift); }},
      {"F.group_norm(weight.mT, 3, bias, eps=0.1)",
       [&] { return group_norm(weight.transpose(), 3, bias, {}, 0.1); }},
      {"F.adaptive_avg_pool1d(x, 3)", [&] { return adaptive_avg_pool1d(x, 3); }},
      {"F.adaptive_avg_pool2d(matrices, (9, 1))",
       [&] { return adaptive_avg_pool2d(matrices, {9, 1}); }},
      {"F.adaptive_max_pool1d(x, 1)", [&] { return adaptive_max_pool1d(x, 1); }},
      {"F.adaptive_max_pool2d(kinks[None, None], 2)",
       [&] { return adaptive_max_pool2d(kinks.unsqueeze(0).unsqueeze(0), 2); }},

      // Losses. PyTorch wants the classes second.
      {"F.cross_entropy(x.mT, targets)", [&] { return cross_entropy(x, targets); }},
      {"F.cross_entropy(x.mT, targets, reduction='sum')",
       [&] { return cross_entropy(x, targets, Reduce::sum); }},
      {"F.cross_entropy(x.mT, targets, reduction='none')",
       [&] { return cross_entropy(x, targets, Reduce::none); }},
      {"F.cross_entropy(row, ids[0, 0])", [&] { return cross_entropy(row, ids[0][0]); }},
      {"F.cross_entropy(x.mT, targets, label_smoothing=0.1)",
       [&] { return cross_entropy(x, targets, Reduce::mean, 0.1); }},
      {"F.cross_entropy(x.mT, targets, reduction='none', label_smoothing=1)",
       [&] { return cross_entropy(x, targets, Reduce::none, 1); }},
      {"F.nll_loss(x.mT.contiguous(), targets)", [&] { return nll_loss(x, targets); }},
      {"F.mse_loss(x, y)", [&] { return mse_loss(x, y); }},
      {"F.l1_loss(x, y, reduction='sum')", [&] { return l1_loss(x, y, Reduce::sum); }},
      {"F.huber_loss(x, y)", [&] { return huber_loss(x, y); }},
      {"F.huber_loss(x, y, 'none', 0.5)", [&] { return huber_loss(x, y, Reduce::none, 0.5); }},
      {"F.binary_cross_entropy_with_logits(x, y.sigmoid())",
       [&] { return binary_cross_entropy_with_logits(x, sigmoid(y)); }},
  };
}

/// A weighted sum of the elements, in f64. Unequal weights let no mistake in a gradient cancel.
Tensor mixed(const Tensor& result) {
  static const Tensor mixture = reference("input/mixture").to(DType::f64);
  return sum(result.flatten() * mixture.narrow(0, 0, result.numel()).to(result.device()));
}

/// The gradient of `mixed(result)` for each input that `result` depends on.
std::map<std::string, Tensor> gradients(const Table& table, const Tensor& result) {
  if (result.requires_grad()) mixed(result).backward();
  std::map<std::string, Tensor> found;
  for (const auto& [name, leaf] : table.leaves()) {
    if (leaf.grad().defined()) found[name] = leaf.grad();
    leaf.set_grad({});
  }
  return found;
}

Tensor central_differences(const Row& row, const Tensor& leaf) {
  constexpr double step = 1e-6;
  const NoGrad no_grad;
  std::vector<double> slopes;
  for (double& element : std::span(leaf.data<double>(), leaf.numel())) {
    const double middle = element;
    element = middle + step;
    const double above = mixed(row.troupe()).item();
    element = middle - step;
    const double below = mixed(row.troupe()).item();
    element = middle;
    slopes.push_back((above - below) / (2 * step));
  }
  return tensor(slopes, leaf.shape());
}

void expect_pytorchs_results(const Table& table) {
  for (const Row& row : table.rows()) {
    SCOPED_TRACE(row.pytorch);
    const Tensor result = row.troupe();
    const Tensor expected = reference("table/value/" + row.pytorch);
    EXPECT_EQ(result.dtype() == DType::f64 ? DType::f32 : result.dtype(), expected.dtype());
    EXPECT_TRUE(close(result, expected, 1e-5, 2e-6));

    auto grads = gradients(table, result);
    for (const auto& [name, leaf] : table.leaves()) {
      const std::string key = fmt::format("table/grad/{}/{}", name, row.pytorch);
      if (!grads.contains(name) && !references().contains(key)) continue;
      EXPECT_TRUE(close(grads[name], reference(key), 1e-5, 5e-6)) << "the gradient of " << name;
    }
  }
}

TEST(DeviceOperations, MatchPyTorch) { expect_pytorchs_results(Table(DType::f32)); }

TEST(DeviceOperations, MatchPyTorchInDoublePrecision) {
  expect_pytorchs_results(Table(DType::f64));
}

TEST(DeviceOperations, MatchPyTorchOnColumnMajorInputs) {
  expect_pytorchs_results(Table(DType::f32, Layout::column_major));
}

TEST(DeviceOperations, MatchPyTorchOnInputsWithGaps) {
  expect_pytorchs_results(Table(DType::f32, Layout::spaced));
}

TEST(CudaOperations, MatchTheCpuInTypeValueAndGradient) {
  REQUIRE_CUDA(1);
  const Table on_gpu(DType::f32, Layout::contiguous, cuda());
  const Table on_cpu(DType::f32, Layout::contiguous, {});
  const std::vector<Row> cpu_rows = on_cpu.rows();
  for (size_t i = 0; const Row& row : on_gpu.rows()) {
    SCOPED_TRACE(row.pytorch);
    const Tensor result = row.troupe();
    const Tensor expected = cpu_rows[i++].troupe();
    EXPECT_EQ(result.device(), cuda());
    EXPECT_EQ(result.dtype(), expected.dtype());
    EXPECT_TRUE(close(result, expected, 1e-5, 2e-6));
    auto grads = gradients(on_gpu, result);
    for (const auto& [name, grad] : gradients(on_cpu, expected)) {
      EXPECT_TRUE(close(grads[name], grad, 1e-5, 5e-6)) << "the gradient of " << name;
    }
  }
}

TEST(Operations, BadEquationsAndWidthsAreRefusedWithARemedy) {
  const Tensor x = ones({2, 3});
  EXPECT_ERROR(einsum("ij,jk", {x}), InputError,
               "in 'ij,jk', the inputs are 2, but the operands are 1");
  EXPECT_ERROR(einsum("", {}), InputError, "the operands are 0");
  EXPECT_ERROR(einsum("i1", {x}), InputError, "'1' is out of place");
  EXPECT_ERROR(einsum("...i...", {x}), InputError, "'.' is out of place");
  EXPECT_ERROR(einsum("ijk...", {x}), ShapeError, "'ijk...' does not fit (2, 3)");
  EXPECT_ERROR(einsum("ij,jk", {x, x}), ShapeError, "'j' stands for the sizes 3 and 2");
  EXPECT_ERROR(einsum("ii", {ones({1, 3})}), ShapeError, "'i' stands for the sizes 1 and 3");
  EXPECT_ERROR(einsum("ij->ii", {x}), InputError, "the output's 'i' is repeated");
  EXPECT_ERROR(einsum("ij->k", {x}), InputError, "the output's 'k'");
  EXPECT_ERROR(einsum("ij,ij", {x, x.to(DType::f64)}), TypeError, "einsum: one tensor is f32");
  EXPECT_ERROR(pad(x, {1}), ShapeError, "give two for each dimension");
  EXPECT_ERROR(pad(x, {INT64_MIN, 9}), ShapeError, "crop at most 3");
  EXPECT_ERROR(pad(x, {3, 0}, PadMode::reflect), ShapeError, "use a width of at most 2");
  EXPECT_ERROR(pad(x, {0, 4}, PadMode::circular), ShapeError, "use a width of at most 3");
  EXPECT_ERROR(pad(x, {1, 1}, PadMode::replicate, 2), InputError, "only PadMode::constant");
  EXPECT_ERROR(flip(x, {1, -1}), ShapeError, "lists a dimension twice");
  EXPECT_ERROR(roll(x, {1, 1}, {0}), ShapeError, "give one shift for each");
  EXPECT_ERROR(repeat(x, {2}), ShapeError, "the counts (2) do not fit (2, 3)");
  EXPECT_ERROR(cross_entropy(x, arange(2), Reduce::mean, 1.5), InputError,
               "label_smoothing is 1.5");
}

TEST(Operations, EinsumAvoidsALargeProductThatTheOrderOfItsOperandsSuggests) {
  const Tensor vector = ones({1 << 20});  // Its outer product would take 4 TiB.
  EXPECT_EQ(einsum("i,j,i,j", {vector, vector, vector, vector}).item(), 0x1p40);
}

TEST(Operations, GradientsMatchFiniteDifferences) {
  const Table table(DType::f64, Layout::contiguous, {});
  for (const Row& row : table.rows()) {
    for (const auto& [name, grad] : gradients(table, row.troupe())) {
      if (name == "kinks") continue;
      EXPECT_TRUE(close(grad, central_differences(row, table.leaves().at(name)), 1e-6, 1e-7))
          << "the gradient of " << name << " in " << row.pytorch;
    }
  }
}

TEST(DeviceOperations, KeepSixteenBitTypesAndLoseOnlyTheirRounding) {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    const double precision = dtype == DType::f16 ? 0x1p-10 : 0x1p-7;
    const Table narrow(dtype);
    const Table wide(DType::f64, Layout::contiguous, {});
    for (const auto& [name, leaf] : narrow.leaves()) {
      wide.leaves().at(name).detach().copy_(leaf.detach());
    }
    const auto near = [&](const Tensor& actual, const Tensor& expected) {
      const double largest = max(where(isfinite(expected), abs(expected), 0)).item();
      return close(actual, expected, 0, 3 * precision * std::max(largest, 1.0));
    };

    const std::vector<Row> wide_rows = wide.rows();
    for (size_t i = 0; const Row& row : narrow.rows()) {
      SCOPED_TRACE(fmt::format("{} in {}", row.pytorch, dtype));
      const Tensor result = row.troupe();
      const Tensor expected = wide_rows[i++].troupe();
      EXPECT_EQ(result.dtype(), expected.dtype() == DType::f64 ? dtype : expected.dtype());
      EXPECT_TRUE(near(result, expected));
      auto grads = gradients(narrow, result);
      for (const auto& [name, grad] : gradients(wide, expected)) {
        EXPECT_TRUE(near(grads[name], grad)) << "the gradient of " << name;
      }
    }
  }
}

}  // namespace
}  // namespace troupe::test
