// cuDNN takes about a second to compile a plan, which serves one shape. So only a batch whose
// length is a multiple of 128 runs as it is. Other records are copied into padded batches, whose
// lengths and sizes are powers of two, and cuDNN skips the padding:
//
//     records of 300, 90, 400, 500 and 20 tokens  ->  batches of 2 x 128, 2 x 512 and 1 x 512
//
// cuDNN's own layout for uneven records has no deterministic backward pass before Hopper.

#include "attention/flash_attention.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <span>

#include "attention/pass.hpp"
#include "kernels/kernels.hpp"
#include "layout.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::gpu {
namespace {

bool needs_padding(const FlashAttentionArgs& args) {
  return !args.lengths.empty() || args.inputs.query.size(2) % AttentionPass::tile != 0;
}

struct Record {
  int64_t length, row, start;
};

/// By their padded length.
std::map<int64_t, std::vector<Record>> records_of(const FlashAttentionArgs& args) {
  std::map<int64_t, std::vector<Record>> records;
  const auto add = [&](Record record) {
    records[std::bit_ceil<uint32_t>(std::max(record.length, AttentionPass::tile))].push_back(
        record);
  };
  const Tensor& query = args.inputs.query;
  for (int64_t row = 0; args.lengths.empty() && row < query.size(0); ++row) {
    add({query.size(2), row, 0});
  }
  for (int64_t start = 0; const int64_t length : args.lengths) {
    add({length, 0, start});
    start += length;
  }
  return records;
}

/// As `pad_records` takes it.
Tensor table_of(std::span<const Record> records, Device device) {
  std::vector<int32_t> numbers;
  numbers.reserve(3 * records.size());
  for (const auto field : {&Record::length, &Record::row, &Record::start}) {
    for (const Record& record : records) numbers.push_back(static_cast<int32_t>(record.*field));
  }
  const UseStream at_once(default_stream());
  return tensor(numbers).view({3, -1}).to(device);
}

void run_padded(const AttentionPass& whole, std::span<const Record> records, int64_t time) {
  const Tensor table = table_of(records, whole.operands[AttentionPass::query].device());
  AttentionPass padded = whole;
  padded.operands[AttentionPass::lengths] = table[0].view({-1, 1, 1, 1});
  for (int i = AttentionPass::statistics; i < whole.operand_count(); ++i) {
    const Tensor& x = whole.operands[i];
    padded.operands[i] = empty({std::ssize(records), x.size(1), time, x.size(3)}, x.options());
    if (!whole.writes(i)) pad_records(padded.operands[i], x, table);
  }
  run_attention_pass(padded);
  for (int i = AttentionPass::statistics; i < whole.operand_count(); ++i) {
    if (whole.writes(i)) unpad_records(whole.operands[i], padded.operands[i], table);
  }
}

/// Whether cuDNN can read `x` where it lies.
bool has_aligned_rows(const Tensor& x) {
  const auto is_whole = [&](int d) { return x.stride(d) % 8 == 0 && x.stride(d) > 0; };
  return alignment(x) >= 16 && is_whole(0) && is_whole(1) && is_whole(2);
}

void run_records(const FlashAttentionArgs& args, const Tensor& grad = {},
                 const AttentionInputs& grads = {}) {
  const auto& [query, key, value] = args.inputs;
  AttentionPass whole{{Tensor(), args.statistics, query, key, value, args.out, grad, grads.query,
                       grads.key, grads.value},
                      args.causal,
                      args.window,
                      static_cast<float>(args.scale)};
  if (!needs_padding(args)) {
    for (int i = AttentionPass::query; i < whole.operand_count(); ++i) {
      Tensor& x = whole.operands[i];
      if (!whole.writes(i) && !has_aligned_rows(x)) x = x.clone();
    }
    run_attention_pass(whole);
    return;
  }
  for (const auto& [time, records] : records_of(args)) {
    for (std::span<const Record> rest = records; !rest.empty();) {
      const size_t count = std::bit_floor(rest.size());
      run_padded(whole, rest.first(count), time);
      rest = rest.subspan(count);
    }
  }
}

}  // namespace

// Padding needs the causal mask, which keeps it from the real queries if Troupe's own kernels have
// to stand in. Short rows would be mostly padding.
bool has_flash_attention(const FlashAttentionArgs& args) {
  const auto& [query, key, value] = args.inputs;
  const int64_t longest = args.lengths.empty() ? query.size(2) : std::ranges::max(args.lengths);
  const auto fits = [](const Tensor& x) { return x.size(3) % 8 == 0 && x.size(3) <= 256; };
  return AttentionPlan::is_available() && query.dtype() == DType::bf16 && fits(query) &&
         fits(value) && query.size(2) == key.size(2) && longest >= AttentionPass::tile / 2 &&
         (args.causal || !needs_padding(args));
}

void flash_attention(const FlashAttentionArgs& args) { run_records(args); }

void flash_attention_backward(const FlashAttentionArgs& args, const Tensor& grad,
                              const AttentionInputs& grad_inputs) {
  run_records(args, grad, grad_inputs);
}

}  // namespace troupe::gpu
