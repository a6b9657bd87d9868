// Rounding weights to blocks, and back. Every sum adds in one order, and no operation is fused or
// approximated, so the blocks are the same on every processor.
//
// A block's *extreme* is its weight of the largest magnitude. The extreme always gets an outermost
// level, which is why weights that came from a block round to the same values again.

#include "troupe/tensor/quantize.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>

#include "cpu/backend.hpp"
#include "cpu/parallel.hpp"
#include "cpu/walk.hpp"

namespace troupe::cpu {
namespace {

using BlockWeights = std::span<const float, quantization_block>;
using BlockCodes = std::array<uint8_t, quantization_block>;

/// An f16 scale reaches 65,504, and the outermost levels are over 100.
constexpr float largest_weight = 6e6;
/// A block with no larger weight has a scale of 0 in f16.
constexpr float smallest_weight = 1e-6;

float extreme_of(BlockWeights weights) {
  // With the sign as the lowest bit, integers are in the order of magnitude, and NaN is above all.
  uint32_t most = 0;
  for (const float weight : weights) {
    most = std::max(most, std::rotl(std::bit_cast<uint32_t>(weight), 1));
  }
  const auto extreme = std::bit_cast<float>(std::rotr(most, 1));
  if (std::abs(extreme) <= largest_weight) return extreme;
  throw InputError("quantize: a weight is {}, and blocks hold only finite weights up to {}",
                   extreme, largest_weight);
}

/// For magnitudes under 2^22. The sum has no bits left for a fraction.
int nearest_integer(float x) {
  constexpr float shift = 0x1.8p23;
  return static_cast<int>(x + shift - shift);
}

/// Finds the scale of a q4 block, by trying eight.
///
/// Each trial stretches the weights so that the extreme lands on or near an outermost level, and
/// rounds each weight x to its nearest level q. For those levels the best scale is Σxq / Σq², which
/// leaves a squared error of Σx² - (Σxq)² / Σq². A weight's levels depend only on its ratio to the
/// extreme, so a table has them ready, for all the trials side by side.
class ScaleSearch {
 public:
  ScaleSearch() {
    for (int trial = 0; trial < trials; ++trial) {
      const float outermost = trial < lanes ? q4_levels.front() : q4_levels.back();
      const float reach = outermost * reaches[trial % lanes];
      for (int bin = 0; bin < bins; ++bin) {
        const float stretched = reach * static_cast<float>(bin - middle_bin) / middle_bin;
        const auto distance = [&](float level) { return std::abs(level - stretched); };
        const auto* nearest = std::ranges::min_element(q4_levels, {}, distance);
        codes_[trial][bin] = static_cast<uint8_t>(nearest - q4_levels.begin());
        levels_[bin][trial / lanes][trial % lanes] = *nearest;
      }
    }
  }

  /// Sets `codes`, and returns their scale.
  float fit(BlockWeights weights, float extreme, BlockCodes& codes) const {
    std::array<int, quantization_block> bin{};
    const float to_bins = middle_bin / extreme;
    for (size_t i = 0; i < bin.size(); ++i) {
      bin[i] = middle_bin + nearest_integer(weights[i] * to_bins);
    }

    Sums low;
    Sums high;
    for (size_t i = 0; i < bin.size(); ++i) {
      low.add(weights[i], levels_[bin[i]][0]);
      high.add(weights[i], levels_[bin[i]][1]);
    }
    const auto scales = std::bit_cast<ByTrial>(std::array{low.scale(), high.scale()});
    const auto gains = std::bit_cast<ByTrial>(std::array{low.gain(), high.gain()});
    const auto best = std::ranges::max_element(gains) - gains.begin();
    for (size_t i = 0; i < bin.size(); ++i) codes[i] = codes_[best][bin[i]];
    return scales[best];
  }

 private:
  static constexpr int lanes = 4;
  static constexpr int trials = 2 * lanes;
  /// Where the extreme lands, relative to the lowest level and then to the highest.
  static constexpr std::array<float, lanes> reaches{0.94F, 0.99F, 1.04F, 1.09F};
  static constexpr int middle_bin = 255;
  static constexpr int bins = 2 * middle_bin + 1;

  using Lanes [[gnu::vector_size(lanes * sizeof(float))]] = float;
  using ByTrial = std::array<float, trials>;

  struct Sums {
    Lanes xq{}, qq{};

    void add(float x, Lanes q) {
      xq += x * q;
      qq += q * q;
    }
    Lanes scale() const { return xq / qq; }
    Lanes gain() const { return xq * scale(); }  // What the levels take off the squared error.
  };

  std::array<std::array<Lanes, 2>, bins> levels_{};
  std::array<std::array<uint8_t, bins>, trials> codes_{};
};

/// Whether every weight is exactly `scale` times a level, as in a block. If so, it sets `codes`.
bool is_exact(BlockWeights weights, float scale, BlockCodes& codes) {
  constexpr uint32_t beyond_f16 = (1 << 13) - 1;
  if ((std::bit_cast<uint32_t>(scale) & beyond_f16) != 0) return false;
  for (size_t i = 0; i < codes.size(); ++i) {
    const auto scaled = [&](float level) { return scale * level; };
    const auto* found = std::ranges::find(q4_levels, weights[i], scaled);
    if (found == q4_levels.end()) return false;
    codes[i] = static_cast<uint8_t>(found - q4_levels.begin());
  }
  return true;
}

float choose_scale(BlockWeights weights, float extreme, BlockCodes& codes) {
  for (const float outermost : {q4_levels.front(), q4_levels.back()}) {
    if (is_exact(weights, extreme / outermost, codes)) return extreme / outermost;
  }
  static const ScaleSearch search;
  return search.fit(weights, extreme, codes);
}

void round_block(BlockWeights weights, float extreme, Q4Block& block) {
  BlockCodes codes{};
  block.scale = Half(choose_scale(weights, extreme, codes));
  for (size_t i = 0; i < block.codes.size(); ++i) {
    block.codes[i] = static_cast<uint8_t>(codes[i] | codes[i + block.codes.size()] << 4);
  }
}

void round_block(BlockWeights weights, float extreme, Q8Block& block) {
  const float scale = std::abs(extreme) / INT8_MAX;
  block.scale = Half(scale);
  for (size_t i = 0; i < block.levels.size(); ++i) {
    block.levels[i] = static_cast<int8_t>(nearest_integer(weights[i] / scale));
  }
}

float level_at(const Q8Block& block, size_t i) { return block.levels[i]; }

float level_at(const Q4Block& block, size_t i) {
  const size_t half = block.codes.size();
  return q4_levels[i < half ? block.codes[i] & 0xF : block.codes[i - half] >> 4];
}

Line matrix_row(const Tensor& matrix, int64_t row) {
  return {matrix.raw_data() + row * matrix.stride(0) * size_of(matrix.dtype()), matrix.dtype(),
          matrix.stride(1)};
}

template <class Block>
void quantize_as(const Tensor& blocks, const Tensor& weights) {
  const int64_t columns = weights.size(1);
  parallel_for(weights.size(0), columns, [&](int64_t begin, int64_t end) {
    std::vector<float> wide(columns);
    for (int64_t row = begin; row < end; ++row) {
      convert({reinterpret_cast<std::byte*>(wide.data())}, matrix_row(weights, row), columns);
      const Line out = matrix_row(blocks, row);
      for (int64_t i = 0; i < columns / quantization_block; ++i) {
        const BlockWeights part(&wide[i * quantization_block], quantization_block);
        const float extreme = extreme_of(part);
        Block block{};
        if (std::abs(extreme) > smallest_weight) round_block(part, extreme, block);
        out.at<Block>(i) = block;
      }
    }
  });
}

template <class Block>
void dequantize_as(const Tensor& weights, const Tensor& blocks) {
  const int64_t count = blocks.size(1);
  parallel_for(weights.size(0), weights.size(1), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const Line in = matrix_row(blocks, row);
      auto* out = reinterpret_cast<float*>(matrix_row(weights, row).data);
      for (int64_t i = 0; i < count; ++i) {
        const Block& block = in.at<Block>(i);
        const auto scale = static_cast<float>(block.scale);
        for (size_t j = 0; j < quantization_block; ++j) *out++ = scale * level_at(block, j);
      }
    }
  });
}

}  // namespace

void quantize_rows(const Tensor& blocks, const Tensor& weights) {
  (blocks.dtype() == DType::q8 ? quantize_as<Q8Block> : quantize_as<Q4Block>)(blocks, weights);
}

void dequantize_rows(const Tensor& weights, const Tensor& blocks) {
  (blocks.dtype() == DType::q8 ? dequantize_as<Q8Block> : dequantize_as<Q4Block>)(weights, blocks);
}

}  // namespace troupe::cpu
