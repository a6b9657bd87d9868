// cuBLASLt: batches of matrices that are stored by columns.

#include <array>
#include <cstring>

#include <cublasLt.h>

#include "capture.hpp"
#include "memory.hpp"
#include "numbers.hpp"

struct cublasLtContext {
  int device;
};

namespace troupe::emulator {
namespace {

struct MatrixLayout {
  cudaDataType type;
  int64_t rows, columns, pitch;
  int32_t count = 1;
  int64_t step = 0;

  Access access(const void* data, bool writes) const {
    return {data, ((count - 1) * step + (columns - 1) * pitch + rows) * bytes_of(type), writes};
  }
};

struct MatmulSettings {
  cublasComputeType_t compute;
  cudaDataType scale;
  std::array<int32_t, 2> transposed{CUBLAS_OP_N, CUBLAS_OP_N};
  bool has_run = false;
};

struct MatmulPreference {
  uint64_t workspace = 0;
  uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
  std::array<uint32_t, 4> alignments{256, 256, 256, 256};
};

// cuBLASLt's objects are opaque blocks, large enough for these.
template <class T, class Opaque>
T& contents(Opaque* opaque) {
  static_assert(sizeof(T) <= sizeof(Opaque));
  return *reinterpret_cast<T*>(opaque);
}

template <class Opaque>
cublasStatus_t create_opaque(Opaque** opaque, const auto& value) {
  *opaque = new Opaque;
  new (*opaque) auto(value);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t destroy_opaque(const auto* opaque) {
  delete opaque;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t assign(auto& field, const void* value, size_t bytes) {
  if (bytes != sizeof field) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(&field, value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

struct Matmul {
  Matmul(cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
         cublasLtMatrixLayout_t out)
      : settings(contents<MatmulSettings>(operation)),
        a(contents<MatrixLayout>(a)),
        b(contents<MatrixLayout>(b)),
        out(contents<MatrixLayout>(out)) {}

  bool turns(int operand) const { return settings.transposed[operand] == CUBLAS_OP_T; }
  int64_t depth() const { return turns(0) ? a.rows : a.columns; }

  bool is_valid() const {
    const bool wide = out.type == CUDA_R_64F;
    return a.type == b.type &&
           (a.type == out.type || (a.type == CUDA_R_16BF && out.type == CUDA_R_32F)) &&
           settings.compute == (wide ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F) &&
           settings.scale == (wide ? CUDA_R_64F : CUDA_R_32F) && a.count == out.count &&
           b.count == out.count && (turns(0) ? a.columns : a.rows) == out.rows &&
           (turns(1) ? b.rows : b.columns) == out.columns &&
           (turns(1) ? b.columns : b.rows) == depth();
  }

  /// Matrix `n`, transposed if asked, with contiguous columns.
  static std::vector<double> unpack(const void* data, const MatrixLayout& m, int64_t n, bool turn) {
    std::vector<double> values(m.rows * m.columns);
    for (int64_t j = 0; j < m.columns; ++j) {
      for (int64_t i = 0; i < m.rows; ++i) {
        values[turn ? i * m.columns + j : j * m.rows + i] =
            read_number(data, m.type, n * m.step + j * m.pitch + i);
      }
    }
    return values;
  }

  void run(double alpha, const void* left, const void* right, double beta, const void* start,
           void* result) const {
    for (int64_t n = 0; n < out.count; ++n) {
      const std::vector<double> x = unpack(left, a, n, turns(0));
      const std::vector<double> y = unpack(right, b, n, turns(1));
      for (int64_t j = 0; j < out.columns; ++j) {
        std::vector<double> sums(out.rows);
        for (int64_t k = 0; k < depth(); ++k) {
          const double factor = y[j * depth() + k];
          for (int64_t i = 0; i < out.rows; ++i) sums[i] += x[k * out.rows + i] * factor;
        }
        for (int64_t i = 0; i < out.rows; ++i) {
          const int64_t place = n * out.step + j * out.pitch + i;
          const double old = beta == 0 ? 0 : beta * read_number(start, out.type, place);
          write_number(result, out.type, place, alpha * sums[i] + old);
        }
      }
    }
  }

  MatmulSettings settings;
  MatrixLayout a, b, out;
};

}  // namespace
}  // namespace troupe::emulator

namespace emulator = troupe::emulator;

const char* cublasLtGetStatusString(cublasStatus_t /*status*/) {
  return emulator::health() != cudaSuccess ? emulator::failure() : "the call's arguments are wrong";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  if (!emulator::may_create("a cuBLASLt handle")) return CUBLAS_STATUS_NOT_INITIALIZED;
  *handle = new cublasLtContext{emulator::current_device()};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t pitch) {
  const emulator::MatrixLayout value{type, static_cast<int64_t>(rows),
                                     static_cast<int64_t>(columns), pitch};
  if (rows == 0 || columns == 0 || pitch < value.rows) return CUBLAS_STATUS_INVALID_VALUE;
  return emulator::create_opaque(layout, value);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation,
                                        cublasComputeType_t compute, cudaDataType_t scale) {
  return emulator::create_opaque(operation, emulator::MatmulSettings{compute, scale});
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return emulator::create_opaque(preference, emulator::MatmulPreference{});
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return emulator::destroy_opaque(handle); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return emulator::destroy_opaque(layout);
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return emulator::destroy_opaque(operation);
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return emulator::destroy_opaque(preference);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t opaque,
                                                cublasLtMatrixLayoutAttribute_t name,
                                                const void* value, size_t bytes) {
  auto& layout = emulator::contents<emulator::MatrixLayout>(opaque);
  if (name == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT)
    return emulator::assign(layout.count, value, bytes);
  if (name != CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET) return CUBLAS_STATUS_NOT_SUPPORTED;
  return emulator::assign(layout.step, value, bytes);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t opaque,
                                              cublasLtMatmulDescAttributes_t name,
                                              const void* value, size_t bytes) {
  auto& transposed = emulator::contents<emulator::MatmulSettings>(opaque).transposed;
  if (name == CUBLASLT_MATMUL_DESC_TRANSA) return emulator::assign(transposed[0], value, bytes);
  if (name != CUBLASLT_MATMUL_DESC_TRANSB) return CUBLAS_STATUS_NOT_SUPPORTED;
  return emulator::assign(transposed[1], value, bytes);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t opaque,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void* value, size_t bytes) {
  auto& preference = emulator::contents<emulator::MatmulPreference>(opaque);
  if (name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
    return emulator::assign(preference.workspace, value, bytes);
  if (name == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK)
    return emulator::assign(preference.reductions, value, bytes);
  const int operand = static_cast<int>(name) - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
  if (operand < 0 || operand > 3) return CUBLAS_STATUS_NOT_SUPPORTED;
  return emulator::assign(preference.alignments[operand], value, bytes);
}

// The algorithm relies on all the alignment that it was promised.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t a,
    cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t /*c*/, cublasLtMatrixLayout_t d,
    cublasLtMatmulPreference_t opaque, int /*wanted*/, cublasLtMatmulHeuristicResult_t* results,
    int* found) {
  if (!emulator::Matmul(operation, a, b, d).is_valid()) return CUBLAS_STATUS_INVALID_VALUE;
  const auto& preference = emulator::contents<emulator::MatmulPreference>(opaque);
  *results = {.workspaceSize = std::min<size_t>(preference.workspace, emulator::workspace_bytes)};
  std::ranges::copy(preference.alignments, results->algo.data);
  *found = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace, size_t room,
                              cudaStream_t stream) {
  using emulator::is_aligned;
  const emulator::Matmul matmul(operation, a_layout, b_layout, d_layout);
  const auto needs = [&](int operand) { return static_cast<int64_t>(algorithm->data[operand]); };
  if (!matmul.is_valid() || handle->device != emulator::current_device() ||
      !is_aligned(c, needs(2)) || c_layout != d_layout || !is_aligned(a, needs(0)) ||
      !is_aligned(b, needs(1)) || !is_aligned(d, needs(3)) || !is_aligned(workspace, 256) ||
      room < emulator::workspace_bytes) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  emulator::note_run(emulator::contents<emulator::MatmulSettings>(operation).has_run,
                     "a cuBLASLt plan", stream);
  const auto run = [=, alpha = emulator::read_number(alpha, matmul.settings.scale, 0),
                    beta = emulator::read_number(beta, matmul.settings.scale, 0)] {
    emulator::poison(workspace, emulator::workspace_bytes);
    matmul.run(alpha, a, b, beta, c, d);
  };
  const std::vector accesses{matmul.a.access(a, false), matmul.b.access(b, false),
                             matmul.out.access(c, false), matmul.out.access(d, true),
                             emulator::Access{workspace, emulator::workspace_bytes, true}};
  return emulator::issue(emulator::lock_machine(), stream, {"a matmul", accesses, run}) ==
                 cudaSuccess
             ? CUBLAS_STATUS_SUCCESS
             : CUBLAS_STATUS_EXECUTION_FAILED;
}
