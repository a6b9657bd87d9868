#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

#include "cpu/backend.hpp"
#include "cpu/parallel.hpp"
#include "cpu/simd/simd.hpp"

namespace troupe::cpu {
namespace {

constexpr int64_t tile_width = 512;

/// `rows` by `width` elements whose rows are `stride` apart. Each column reduces to one result.
template <class T>
struct Tile {
  const T* data;
  int64_t rows, width, stride;
};

/// Calls `visit(tile, position of its first result)`. A result never spans tiles, so it does not
/// depend on the threads.
template <class T>
void each_tile(const Tensor& in, const auto& visit) {
  const T* data = in.data<T>();
  const int64_t rows = in.size(1);
  const int64_t inner = in.size(2);
  const int64_t across = (inner + tile_width - 1) / tile_width;
  parallel_for(in.size(0) * across, rows * std::min(inner, tile_width),
               [&](int64_t begin, int64_t end) {
                 for (int64_t i = begin; i < end; ++i) {
                   const int64_t outer = i / across;
                   const int64_t column = i % across * tile_width;
                   visit(Tile<T>{data + outer * rows * inner + column, rows,
                                 std::min(tile_width, inner - column), inner},
                         outer * inner + column);
                 }
               });
}

template <class T>
void sum(const Tile<T>& tile, T* out) {
  std::fill_n(out, tile.width, T{});
  for (int64_t row = 0; row < tile.rows; ++row) {
    for (int64_t i = 0; i < tile.width; ++i) out[i] += tile.data[row * tile.stride + i];
  }
}

// Short stretches add in f32 vectors and their totals in f64, so the error does not grow with size.
void sum(const Tile<float>& tile, float* out) {
  if (tile.stride == 1) {
    *out = static_cast<float>(simd().sum(tile.data, tile.rows));
    return;
  }
  constexpr int64_t stretch = 64;
  std::array<double, tile_width> totals{};
  for (int64_t first = 0; first < tile.rows; first += stretch) {
    simd().sum_rows(out, tile.data + first * tile.stride, std::min(stretch, tile.rows - first),
                    tile.stride, tile.width);
    for (int64_t i = 0; i < tile.width; ++i) totals[i] += out[i];
  }
  for (int64_t i = 0; i < tile.width; ++i) out[i] = static_cast<float>(totals[i]);
}

template <class T, class Beats>
void choose(const Tensor& out, const Tensor& in, bool positions, Beats beats) {
  each_tile<T>(in, [&](const Tile<T>& tile, int64_t first) {
    std::array<T, tile_width> best;
    std::array<int64_t, tile_width> where;
    std::copy_n(tile.data, tile.width, best.begin());
    std::fill_n(where.begin(), tile.width, 0);
    for (int64_t row = 1; row < tile.rows; ++row) {
      for (int64_t i = 0; i < tile.width; ++i) {
        const T x = tile.data[row * tile.stride + i];
        if (beats(x, best[i]) || (std::isnan(x) && !std::isnan(best[i]))) {
          best[i] = x;
          where[i] = row;
        }
      }
    }
    if (positions) {
      std::copy_n(where.begin(), tile.width, out.data<int64_t>() + first);
    } else {
      std::copy_n(best.begin(), tile.width, out.data<T>() + first);
    }
  });
}

template <class T>
void reduce_as(Reduction reduction, const Tensor& out, const Tensor& in) {
  switch (reduction) {
    case Reduction::sum:
      each_tile<T>(in, [results = out.data<T>()](const Tile<T>& tile, int64_t first) {
        sum(tile, results + first);
      });
      break;
    case Reduction::max:
    case Reduction::argmax:
      choose<T>(out, in, reduction == Reduction::argmax, std::greater{});
      break;
    case Reduction::min:
    case Reduction::argmin:
      choose<T>(out, in, reduction == Reduction::argmin, std::less{});
      break;
  }
}

}  // namespace

void reduce(Reduction reduction, const Tensor& out, const Tensor& in) {
  if (in.dtype() == DType::f32) {
    reduce_as<float>(reduction, out, in);
  } else if (in.dtype() == DType::f64) {
    reduce_as<double>(reduction, out, in);
  } else {
    reduce_as<int64_t>(reduction, out, in);
  }
}

}  // namespace troupe::cpu
