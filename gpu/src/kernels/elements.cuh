#pragma once

// Loading, converting and storing elements, a *pack* of a few at a time. A pack is one vector
// access where its address allows that, and separate accesses to the same values otherwise, so that
// no result depends on alignment.

#include <array>
#include <cstdint>
#include <type_traits>

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/launch.cuh"
#include "troupe/tensor/formulas.hpp"

namespace troupe::gpu {

using formulas::cast;

template <class T>
__device__ T& at(Span<T> span, int64_t i) {
  return span.data[within(i, span.size)];
}

template <class T, int N = pack_size>
using Pack = std::array<T, N>;

template <class T, int N>
struct alignas(std::min<size_t>(16, N * sizeof(T))) Vector {
  Pack<T, N> items;
};

/// Elements `first`, `first + stride` and so on, of which only `count` may exist.
struct Run {
  int64_t first;
  int64_t count;
  int64_t stride = 1;
};

template <int N, class T>
__device__ bool is_vector(Span<T> span, Run run) {
  if (N == 1 || run.stride != 1 || run.count < N) return false;
  const auto address = reinterpret_cast<uintptr_t>(&at(span, run.first + N - 1) - (N - 1));
  return address % alignof(Vector<std::remove_const_t<T>, N>) == 0;
}

/// A run's first `N` elements as `C`, with `missing` for those past its end.
template <class C = float, int N = pack_size, class T>
__device__ Pack<C, N> load(Span<T> from, Run run, C missing = {}) {
  Pack<C, N> values;
  if (is_vector<N>(from, run)) {
    const auto vector =
        *reinterpret_cast<const Vector<std::remove_const_t<T>, N>*>(&at(from, run.first));
    for (int i = 0; i < N; ++i) values[i] = cast<C>(vector.items[i]);
  } else {
    for (int i = 0; i < N; ++i) {
      values[i] = i < run.count ? cast<C>(at(from, run.first + i * run.stride)) : missing;
    }
  }
  return values;
}

template <class T, class C, size_t Size>
__device__ void store(Span<T> to, Run run, const std::array<C, Size>& values) {
  constexpr int n = Size;
  if (is_vector<n>(to, run)) {
    Vector<T, n> vector;
    for (int i = 0; i < n; ++i) vector.items[i] = cast<T>(values[i]);
    *reinterpret_cast<Vector<T, n>*>(&at(to, run.first)) = vector;
  } else {
    for (int i = 0; i < n; ++i) {
      if (i < run.count) at(to, run.first + i * run.stride) = cast<T>(values[i]);
    }
  }
}

/// Memory whose element type is known only at run time. All threads take the same branch for it,
/// which costs little beside the access and saves compiling a kernel for each mix of types.
template <class Byte>
struct Untyped {
  Span<Byte> bytes;
  DType dtype;

  /// Calls `f` with the span of elements.
  template <class F>
  __device__ auto visit(F f) const {
    // clang-format off
    switch (dtype) {
      case DType::f32:  return f(as<float>());
      case DType::bf16: return f(as<__nv_bfloat16>());
      case DType::f16:  return f(as<__half>());
      case DType::f64:  return f(as<double>());
      case DType::i64:  return f(as<int64_t>());
      case DType::i32:  return f(as<int32_t>());
      case DType::u8:   return f(as<uint8_t>());
      default:          return f(as<bool>());
    }
    // clang-format on
  }

  template <class T, class Element = std::conditional_t<std::is_const_v<Byte>, const T, T>>
  __device__ Span<Element> as() const {
    return {reinterpret_cast<Element*>(bytes.data), bytes.size / static_cast<int64_t>(sizeof(T))};
  }
};

/// Calls `f(T{})` with the type that stores `dtype`, which is one that the fused kernels take.
template <class F>
void with_fused_type(DType dtype, const F& f) {
  dtype == DType::bf16 ? f(__nv_bfloat16{}) : f(float{});
}

/// Likewise for the types that kernels compute in.
template <class F>
void with_compute_type(DType dtype, const F& f) {
  if (dtype == DType::f32) {
    f(float{});
  } else {
    dtype == DType::f64 ? f(double{}) : f(int64_t{});
  }
}

/// Likewise with an integer of the same size, for kernels that only move elements.
template <class F>
void with_bits_type(DType dtype, const F& f) {
  if (const int64_t size = size_of(dtype); size <= 2) {
    size == 1 ? f(uint8_t{}) : f(uint16_t{});
  } else {
    size == 4 ? f(uint32_t{}) : f(uint64_t{});
  }
}

/// Whether `index` is in [0, bound). If not, the stream's next synchronization throws.
__device__ inline bool expect_index(Fault* fault, Fault::Kind kind, int64_t index, int64_t bound) {
  if (index >= 0 && index < bound) return true;
  fault->index = index;
  fault->bound = bound;
  __threadfence_system();  // The host may look at any time.
  fault->kind = kind;
  return false;
}

}  // namespace troupe::gpu
