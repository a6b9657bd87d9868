#include "cpu/gemm/gemm.hpp"

#include <oneapi/dnnl/dnnl.h>

#include "cpu/backend.hpp"
#include "cpu/parallel.hpp"
#include "cpu/simd/simd.hpp"

namespace troupe::cpu {
namespace {

bool is_row_major(const Matrix<float>& m) {
  return (m.columns == 1 || m.column_stride == 1) && (m.rows == 1 || m.row_stride >= m.columns);
}

/// The distance between rows, or between columns if those are what is contiguous.
int64_t leading_stride(const Matrix<float>& m) {
  const Matrix<float> stored = is_row_major(m) ? m : m.transposed();
  return stored.rows == 1 ? stored.columns : stored.row_stride;
}

/// Multiplies with the AVX-512 kernels. Returns false, having done nothing, where oneDNN is the
/// better choice: on other processors, and for products so thin that a tile would be mostly
/// padding.
bool own_gemm([[maybe_unused]] const Result& result, [[maybe_unused]] const Matrix<float>& a,
              [[maybe_unused]] const Matrix<float>& b) {
#ifdef __x86_64__
  if (!simd().has_avx512 || std::min({a.rows, a.columns, b.columns}) < 32) return false;
  // The two kernels add in different orders, so the bits depend on the operands' layout. Where a
  // pipeline is cut does not change that layout.
  const bool has_long_columns = b.row_stride == 1 && b.rows >= 256;
  const auto multiply = has_long_columns ? avx512::multiply_streamed : avx512::multiply_packed;

  // Threads share out the longer side, since each packs the other side's operand for itself.
  constexpr int64_t share = 48;
  const bool across = b.columns >= a.rows;
  const int64_t count = (std::max(a.rows, b.columns) + share - 1) / share;
  parallel_for(count, std::min(a.rows, b.columns) * a.columns, [&](int64_t begin, int64_t end) {
    const int64_t first = begin * share;
    const int64_t size = (end - begin) * share;
    if (across) {
      multiply(result.part(0, first, a.rows, size), a, b.part(0, first, b.rows, size));
    } else {
      multiply(result.part(first, 0, size, b.columns), a.part(first, 0, size, a.columns), b);
    }
  });
  return true;
#else
  return false;
#endif
}

/// For f64 and i64, which are for checks and not for speed.
template <class T>
  requires(!std::is_same_v<T, float>)
void gemm(const Matrix<T>& out, const Matrix<T>& a, const Matrix<T>& b, bool accumulate) {
  for (int64_t i = 0; i < out.rows; ++i) {
    for (int64_t j = 0; j < out.columns; ++j) {
      T sum = accumulate ? out(i, j) : T{};
      for (int64_t k = 0; k < a.columns; ++k) sum += a(i, k) * b(k, j);
      out(i, j) = sum;
    }
  }
}

template <class T>
void matmul_as(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate) {
  const int64_t elements = out.size(-2) * out.size(-1);
  const int64_t count = out.numel() / elements;
  const auto multiply = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      gemm(Matrix<T>::of(out, i), Matrix<T>::of(a, i), Matrix<T>::of(b, i), accumulate);
    }
  };
  // Threads take whole matrices if there are enough, and otherwise they share out each one.
  if (count >= thread_budget()) {
    parallel_for(count, elements * a.size(-1) / 8, multiply);
  } else {
    multiply(0, count);
  }
}

}  // namespace

void gemm(const Matrix<float>& out, const Matrix<float>& a, const Matrix<float>& b, bool accumulate,
          float scale) {
  if (!is_row_major(out)) {
    gemm(out.transposed(), b.transposed(), a.transposed(), accumulate, scale);
    return;
  }
  if (own_gemm({out, accumulate ? out : Matrix<float>{}, scale}, a, b)) return;
  const dnnl_status_t status =
      dnnl_sgemm(is_row_major(a) ? 'N' : 'T', is_row_major(b) ? 'N' : 'T', out.rows, out.columns,
                 a.columns, scale, a.data, leading_stride(a), b.data, leading_stride(b),
                 accumulate ? 1 : 0, out.data, leading_stride(out));
  if (status == dnnl_out_of_memory) throw OutOfMemory("matmul: oneDNN is out of memory");
  if (status != dnnl_success) {
    throw Error("matmul: oneDNN failed on ({}, {}) x ({}, {}) with status {}", a.rows, a.columns,
                b.rows, b.columns, static_cast<int>(status));
  }
}

void matmul(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate) {
  if (out.numel() == 0 || a.size(-1) == 0) {
    if (!accumulate) copy(out, 0);
  } else if (a.dtype() == DType::bf16) {
    bf16_matmul(out, a, b, accumulate);
  } else if (out.dtype() == DType::f32) {
    matmul_as<float>(out, a, b, accumulate);
  } else if (out.dtype() == DType::f64) {
    matmul_as<double>(out, a, b, accumulate);
  } else {
    matmul_as<int64_t>(out, a, b, accumulate);
  }
}

void affine(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& bias) {
  using Floats = Matrix<float>;
  const Tensor start = bias.expand(out.shape());
  if (out.dtype() == DType::f32 && bias.dtype() == DType::f32 && bias.stride(0) == 1 &&
      own_gemm({Floats::of(out), Floats::of(start)}, Floats::of(a), Floats::of(b))) {
    return;
  }
  copy(out, start);
  matmul(out, a, b, true);
}

}  // namespace troupe::cpu
