// Widens the blocks of quantize.hpp. A thread takes a pack of a block's weights, so that the stores
// coalesce.

#include "kernels/elements.cuh"
#include "kernels/kernels.hpp"
#include "troupe/tensor/quantize.hpp"

namespace troupe::gpu {
namespace {

struct QuantizedRows {
  Span<const uint8_t> bytes;
  int64_t columns, row_stride, column_stride;  // In blocks.
  int block_bytes;
  std::array<int8_t, 16> code_levels = q4_levels;

  __device__ float level(int64_t first_byte, int i) const {
    constexpr int half = quantization_block / 2;
    const int64_t levels = first_byte + int64_t{sizeof(Half)};
    if (block_bytes == sizeof(Q8Block)) return static_cast<int8_t>(at(bytes, levels + i));
    return code_levels[at(bytes, levels + i % half) >> (i / half * 4) & 15];
  }
};

template <class T>
__global__ void dequantize_kernel(const __grid_constant__ QuantizedRows rows, Span<T> out) {
  each_item(out.size / pack_size, [&](int64_t pack) {
    const int64_t block = pack * pack_size / quantization_block;
    const int64_t first_byte = rows.block_bytes * (block / rows.columns * rows.row_stride +
                                                   block % rows.columns * rows.column_stride);
    const float scale = *reinterpret_cast<const __half*>(&at(rows.bytes, first_byte));
    const auto first = static_cast<int>(pack * pack_size % quantization_block);
    Pack<float> weights;
    for (int k = 0; k < pack_size; ++k) weights[k] = scale * rows.level(first_byte, first + k);
    store(out, {pack * pack_size, pack_size}, weights);
  });
}

}  // namespace

void dequantize(const Tensor& out, const Tensor& blocks) {
  with_fused_type(out.dtype(), [&]<class T>(T) {
    Work work(out.device());
    const QuantizedRows rows{work.reads<uint8_t>(blocks), blocks.size(1), blocks.stride(0),
                             blocks.stride(1), static_cast<int>(size_of(blocks.dtype()))};
    start(work, "dequantize", dequantize_kernel<T>, threads_for(out.numel() / pack_size), rows,
          work.writes<T>(out));
  });
}

}  // namespace troupe::gpu
