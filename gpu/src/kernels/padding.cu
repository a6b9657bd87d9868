// Moves records of uneven lengths between their packed form and a batch of padded rows.

#include "kernels/elements.cuh"
#include "kernels/kernels.hpp"

namespace troupe::gpu {
namespace {

struct RecordLayout {
  static constexpr int n = 8;  // The elements that a thread moves.

  struct Step {
    Run padded, packed;  // `packed` is empty after the record's end.
  };

  Span<const int32_t> records;
  int64_t count, heads, time, features;
  std::array<int64_t, 3> padded_strides, packed_strides;

  RecordLayout(Work& work, const Tensor& padded, const Tensor& packed, const Tensor& table)
      : records(work.reads<int32_t>(table)),
        count(padded.size(0)),
        heads(padded.size(1)),
        time(padded.size(2)),
        features(padded.size(3)),
        padded_strides{padded.stride(0), padded.stride(1), padded.stride(2)},
        packed_strides{packed.stride(0), packed.stride(1), packed.stride(2)} {}

  constexpr int64_t steps() const { return count * time * heads * ceil_div(features, n); }

  __device__ Step operator[](int64_t i) const {
    const int64_t packs = ceil_div(features, n);
    const int64_t feature = i % packs * n;
    const int64_t head = i / packs % heads;
    const int64_t position = i / (packs * heads) % time;
    const int64_t record = i / (packs * heads * time);
    const auto place = [&](const std::array<int64_t, 3>& strides, int64_t row, int64_t start) {
      return row * strides[0] + head * strides[1] + (start + position) * strides[2] + feature;
    };
    return {{place(padded_strides, record, 0), features - feature},
            {place(packed_strides, at(records, count + record), at(records, 2 * count + record)),
             position < at(records, record) ? features - feature : 0}};
  }
};

template <class Bits>
__global__ void pad_records_kernel(const __grid_constant__ RecordLayout layout, Span<Bits> padded,
                                   Span<const Bits> packed) {
  each_item(layout.steps(), [&](int64_t i) {
    const RecordLayout::Step step = layout[i];
    store(padded, step.padded, load<Bits, RecordLayout::n>(packed, step.packed));
  });
}

template <class Bits>
__global__ void unpad_records_kernel(const __grid_constant__ RecordLayout layout, Span<Bits> packed,
                                     Span<const Bits> padded) {
  each_item(layout.steps(), [&](int64_t i) {
    const RecordLayout::Step step = layout[i];
    if (step.packed.count == 0) return;
    store(packed, step.packed, load<Bits, RecordLayout::n>(padded, step.padded));
  });
}

}  // namespace

void pad_records(const Tensor& padded, const Tensor& packed, const Tensor& records) {
  with_bits_type(padded.dtype(), [&]<class Bits>(Bits) {
    Work work(padded.device());
    const RecordLayout layout(work, padded, packed, records);
    start(work, "pad_records", pad_records_kernel<Bits>, threads_for(layout.steps()), layout,
          work.writes<Bits>(padded), work.reads<Bits>(packed));
  });
}

void unpad_records(const Tensor& packed, const Tensor& padded, const Tensor& records) {
  with_bits_type(padded.dtype(), [&]<class Bits>(Bits) {
    Work work(padded.device());
    const RecordLayout layout(work, padded, packed, records);
    start(work, "unpad_records", unpad_records_kernel<Bits>, threads_for(layout.steps()), layout,
          work.writes<Bits>(packed), work.reads<Bits>(padded));
  });
}

}  // namespace troupe::gpu
