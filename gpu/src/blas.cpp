// Matrix products through cuBLASLt. f32 stays f32 and is never rounded to TF32. The algorithm is
// the first that the heuristics offer, and is not chosen by timing, so that a shape gives the same
// bits in every run.

#include "blas.hpp"

#include <array>

#include <cublasLt.h>

#include "layout.hpp"
#include "plan_cache.hpp"

namespace troupe::gpu {
namespace {

void check_blas(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw Error("matmul: cuBLASLt failed: {}", cublasLtGetStatusString(status));
}

template <class Pointer>
using BlasObject = std::unique_ptr<std::remove_pointer_t<Pointer>, cublasStatus_t (*)(Pointer)>;

template <class Pointer>
BlasObject<Pointer> make_blas_object(cublasStatus_t (*destroy)(Pointer), auto create,
                                     auto... arguments) {
  Pointer created = nullptr;
  check_blas(create(&created, arguments...));
  return {created, destroy};
}

struct BlasHandle {
  BlasObject<cublasLtHandle_t> handle = make_blas_object(cublasLtDestroy, cublasLtCreate);
};

bool is_column_major(const Tensor& x) {
  return (x.size(-2) == 1 || x.stride(-2) == 1) && (x.size(-1) == 1 || x.stride(-1) >= x.size(-2));
}

/// A run of matrices as cuBLAS sees them: stored by columns, and perhaps to be transposed.
struct StoredMatrices {
  StoredMatrices(const Tensor& x, int64_t step, uint32_t alignment)
      : dtype(x.dtype()), transposed(!is_column_major(x)), step(step), alignment(alignment) {
    const Tensor stored = transposed ? x.transpose() : x;
    rows = stored.size(-2);
    columns = stored.size(-1);
    pitch = columns == 1 ? rows : stored.stride(-1);
  }

  BlasObject<cublasLtMatrixLayout_t> layout(int32_t count) const {
    const cudaDataType wide = dtype == DType::f64 ? CUDA_R_64F : CUDA_R_32F;
    auto made = make_blas_object(cublasLtMatrixLayoutDestroy, cublasLtMatrixLayoutCreate,
                                 dtype == DType::bf16 ? CUDA_R_16BF : wide, rows, columns, pitch);
    const auto set = [&](cublasLtMatrixLayoutAttribute_t name, auto value) {
      check_blas(cublasLtMatrixLayoutSetAttribute(made.get(), name, &value, sizeof value));
    };
    set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, count);
    set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, step);
    return made;
  }

  DType dtype;
  bool transposed;
  int64_t step;  // From one matrix to the next.
  uint32_t alignment;
  int64_t rows, columns, pitch;
};

/// a, b and out.
using Product = std::array<StoredMatrices, 3>;

struct BlasPlan : RunnablePlan {
  BlasPlan(cublasLtHandle_t handle, const Product& product, int32_t count)
      : operation(make_blas_object(
            cublasLtMatmulDescDestroy, cublasLtMatmulDescCreate,
            product[2].dtype == DType::f64 ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F,
            product[2].dtype == DType::f64 ? CUDA_R_64F : CUDA_R_32F)),
        a(product[0].layout(count)),
        b(product[1].layout(count)),
        out(product[2].layout(count)) {
    const auto transpose = [&](cublasLtMatmulDescAttributes_t name, const StoredMatrices& x) {
      const int32_t value = x.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
      check_blas(cublasLtMatmulDescSetAttribute(operation.get(), name, &value, sizeof value));
    };
    transpose(CUBLASLT_MATMUL_DESC_TRANSA, product[0]);
    transpose(CUBLASLT_MATMUL_DESC_TRANSB, product[1]);

    const auto preference =
        make_blas_object(cublasLtMatmulPreferenceDestroy, cublasLtMatmulPreferenceCreate);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
      check_blas(
          cublasLtMatmulPreferenceSetAttribute(preference.get(), name, &value, sizeof value));
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{32} << 20);
    // The other ways to split the inner dimension round the parts' sums to the output's type.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, product[0].alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, product[1].alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, product[2].alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, product[2].alignment);

    int found = 0;
    check_blas(cublasLtMatmulAlgoGetHeuristic(handle, operation.get(), a.get(), b.get(), out.get(),
                                              out.get(), preference.get(), 1, &choice, &found));
    if (found == 0) check_blas(CUBLAS_STATUS_NOT_SUPPORTED);
  }

  BlasObject<cublasLtMatmulDesc_t> operation;
  BlasObject<cublasLtMatrixLayout_t> a, b, out;
  cublasLtMatmulHeuristicResult_t choice{};
};

/// One cuBLASLt call. Each of a, b and out is [count, rows, columns], and `out` is column-major.
/// The product is added to `start`, if that is defined, which is laid out like `out`.
void gemm_run(const std::array<Tensor, 3>& operands, const Tensor& start, double scale) {
  static auto* const handles = new PlanCache<BlasHandle>("a cuBLASLt handle");
  static auto* const plans = new PlanCache<BlasPlan>("a cuBLASLt plan");
  const auto& [a, b, out] = operands;
  const auto count = static_cast<int32_t>(out.size(0));
  std::vector<int64_t> key{count};
  const auto describe = [&](const Tensor& x) {
    const StoredMatrices m(x, count > 1 ? x.stride(0) : 0, alignment(x));
    key.insert(key.end(), {static_cast<int64_t>(m.dtype), m.transposed ? 1 : 0, m.step, m.alignment,
                           m.rows, m.columns, m.pitch});
    return m;
  };
  const Product product{describe(a), describe(b), describe(out)};

  Work work(out.device());
  cublasLtHandle_t handle = handles->find(work, {}).handle.get();
  const BlasPlan& plan = plans->find_to_run(work, std::move(key), handle, product, count);
  if (work.is_skipped()) return;

  const std::array<double, 2> wide{scale, start.defined() ? 1.0 : 0.0};
  const std::array<float, 2> narrow{static_cast<float>(wide[0]), static_cast<float>(wide[1])};
  const auto factor = [&](int i) -> const void* {
    if (out.dtype() == DType::f64) return &wide[i];
    return &narrow[i];
  };
  std::byte* sums = work.writes<std::byte>(out).data;
  const std::byte* first = start.defined() ? work.reads<std::byte>(start).data : sums;
  const size_t room = plan.choice.workspaceSize;
  check_blas(cublasLtMatmul(handle, plan.operation.get(), factor(0), work.reads<std::byte>(a).data,
                            plan.a.get(), work.reads<std::byte>(b).data, plan.b.get(), factor(1),
                            first, plan.out.get(), sums, plan.out.get(), &plan.choice.algo,
                            work.workspace(static_cast<int64_t>(room)), room, work.stream()));
}

}  // namespace

bool can_project(const ProjectionArgs& args) {
  return args.weight.dtype() == args.x.dtype() && args.start.defined() &&
         args.start.is_contiguous() && alignment(args.start) >= alignment(args.out);
}

void project(const ProjectionArgs& args) {
  const Tensor weight = args.transposed ? args.weight : args.weight.transpose();
  gemm_run(
      {weight.unsqueeze(0), args.x.transpose().unsqueeze(0), args.out.transpose().unsqueeze(0)},
      args.start, 1);
}

// One call covers the longest run of evenly spaced matrices, and the host loops over the rest.
void gemm(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate, double scale) {
  if (!is_column_major(out)) {
    gemm(out.transpose(), b.transpose(), a.transpose(), accumulate, scale);
    return;
  }
  const std::array operands{a, b, out};
  const int rank = out.rank() - 2;
  Shape batch = out.shape().slice(0, rank);
  std::array steps{a.strides().slice(0, rank), b.strides().slice(0, rank),
                   out.strides().slice(0, rank)};
  merge_dimensions(batch, steps);
  const auto run = static_cast<int>(std::ranges::max_element(batch) - batch.begin());
  const int64_t length = std::exchange(batch[run], 1);

  constexpr int64_t longest_run = 65535;  // Some kernels give the batch a dimension of their grid.
  for (int64_t position = 0; position < batch.product(); ++position) {
    for (int64_t first = 0; first < length; first += longest_run) {
      const auto matrices = [&](int k) {
        const Tensor& x = operands[k];
        int64_t offset = x.offset() + first * steps[k][run];
        int64_t rest = position;
        for (int d = 0; d < batch.size(); rest /= batch[d++])
          offset += rest % batch[d] * steps[k][d];
        return Tensor(x.storage(), x.dtype(),
                      {std::min(longest_run, length - first), x.size(-2), x.size(-1)},
                      {steps[k][run], x.stride(-2), x.stride(-1)}, offset);
      };
      gemm_run({matrices(0), matrices(1), matrices(2)}, accumulate ? matrices(2) : Tensor(), scale);
    }
  }
}

}  // namespace troupe::gpu
