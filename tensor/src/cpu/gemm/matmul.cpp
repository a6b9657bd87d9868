// From the back end's products of tensors to `gemm`.

#include "cpu/backend.hpp"
#include "cpu/gemm/gemm.hpp"
#include "cpu/parallel.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::cpu {
namespace {

/// Calls `multiply(i)` for each matrix of `out`. Threads take whole matrices if there are enough,
/// and otherwise they share out each one.
void each_matrix(const Tensor& out, int64_t terms, const auto& multiply) {
  const int64_t elements = out.size(-2) * out.size(-1);
  const int64_t count = out.numel() / elements;
  parallel_for(count, count >= thread_budget() ? elements * terms / 8 : 0,
               [&](int64_t begin, int64_t end) {
                 for (int64_t i = begin; i < end; ++i) multiply(i);
               });
}

/// For f64 and i64, which are for checks and not for speed.
template <class T>
void plain_product(const Matrix<T>& out, const Matrix<T>& a, const Matrix<T>& b, bool accumulate) {
  for (int64_t i = 0; i < out.rows; ++i) {
    for (int64_t j = 0; j < out.columns; ++j) {
      T sum = accumulate ? out(i, j) : T{};
      for (int64_t k = 0; k < a.columns; ++k) sum += a(i, k) * b(k, j);
      out(i, j) = sum;
    }
  }
}

template <class T>
void plain_matmul(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate) {
  each_matrix(out, a.size(-1), [&](int64_t i) {
    plain_product(Matrix<T>::of(out, i), Matrix<T>::of(a, i), Matrix<T>::of(b, i), accumulate);
  });
}

/// Lets `write` add up in f32 what `out` is to hold, and rounds that once if `out` is bf16.
void in_f32(const Tensor& out, bool accumulate, const auto& write) {
  if (out.dtype() == DType::f32) {
    write(out);
    return;
  }
  const Tensor sums = empty(out.shape());
  if (accumulate) copy(sums, out);
  write(sums);
  copy(out, sums);
}

void multiply_into(const Matrix<float>& out, const Factor& a, const Factor& b, bool accumulate) {
  if (out.columns > 1 && out.column_stride != 1) {
    multiply_into(out.transposed(), b.transposed(), a.transposed(), accumulate);
  } else {
    gemm({out, accumulate ? out : Matrix<float>{}}, a, b);
  }
}

}  // namespace

void matmul(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate) {
  if (out.numel() == 0 || a.size(-1) == 0) {
    if (!accumulate) copy(out, 0);
  } else if (out.dtype() == DType::f64) {
    plain_matmul<double>(out, a, b, accumulate);
  } else if (out.dtype() == DType::i64) {
    plain_matmul<int64_t>(out, a, b, accumulate);
  } else {
    in_f32(out, accumulate, [&](const Tensor& sums) {
      each_matrix(sums, a.size(-1), [&](int64_t i) {
        multiply_into(Matrix<float>::of(sums, i), Factor::of(a, i), Factor::of(b, i), accumulate);
      });
    });
  }
}

void project(const ProjectionArgs& args) {
  Factor weight = Factor::of(args.weight);
  weight.rounded = args.x.dtype() == DType::bf16 && weight.dtype != DType::bf16;
  in_f32(args.out, false, [&](const Tensor& sums) {
    Result result{Matrix<float>::of(sums)};
    if (args.start.defined()) result.start = Matrix<float>::of(args.start);
    gemm(result, Factor::of(args.x), args.transposed ? weight.transposed() : weight);
  });
}

}  // namespace troupe::cpu
