// cuFFT: batches of one-dimensional real transforms.

#include <complex>
#include <map>

#include <cufft.h>
#include <kissfft/kissfft.hh>

#include "capture.hpp"
#include "memory.hpp"
#include "numbers.hpp"

namespace troupe::emulator {
namespace {

struct Transform {
  int device = 0;
  int64_t n = 0, rows = 0;
  cufftType type{};
  cudaStream_t stream = nullptr;
  void* workspace = nullptr;
  bool has_run = false;

  bool is_inverse() const { return type == CUFFT_C2R || type == CUFFT_Z2D; }
  cudaDataType real() const {
    return type == CUFFT_R2C || type == CUFFT_C2R ? CUDA_R_32F : CUDA_R_64F;
  }
  int64_t bins() const { return n / 2 + 1; }
  int64_t spectrum_bytes() const { return rows * bins() * 2 * bytes_of(real()); }

  void run(void* signal, void* spectrum) const {
    const kissfft<double> fft(n, is_inverse());
    std::vector<std::complex<double>> in(n);
    std::vector<std::complex<double>> out(n);
    for (int64_t row = 0; row < rows; ++row) {
      const auto bin = [&](int64_t k) { return 2 * (row * bins() + k); };
      for (int64_t i = 0; i < n; ++i) {
        if (!is_inverse()) {
          in[i] = read_number(signal, real(), row * n + i);
        } else if (i < bins()) {
          in[i] = {read_number(spectrum, real(), bin(i)),
                   read_number(spectrum, real(), bin(i) + 1)};
        } else {
          in[i] = std::conj(in[n - i]);
        }
      }
      n == 1 ? void(out = in) : fft.transform(in.data(), out.data());
      for (int64_t i = 0; i < n; ++i) {
        if (is_inverse()) {
          write_number(signal, real(), row * n + i, out[i].real());
        } else if (i < bins()) {
          write_number(spectrum, real(), bin(i), out[i].real());
          write_number(spectrum, real(), bin(i) + 1, out[i].imag());
        }
      }
    }
    poison(workspace, workspace_bytes);
    if (is_inverse()) poison(spectrum, spectrum_bytes());  // cuFFT overwrites it.
  }
};

auto* const transforms = new std::map<cufftHandle, Transform>;

cufftResult with_transform(cufftHandle plan, const auto& change) {
  const Lock lock = lock_machine();
  if (!transforms->contains(plan)) return CUFFT_INVALID_PLAN;
  change(transforms->at(plan));
  return CUFFT_SUCCESS;
}

cufftResult execute_transform(cufftHandle plan, cufftType type, void* signal, void* spectrum) {
  Transform t;
  with_transform(plan, [&](Transform& found) {
    t = found;
    found.has_run = true;
  });
  note_run(t.has_run, "a cuFFT plan", t.stream);
  const int64_t size = bytes_of(t.real());
  if (t.type != type || t.device != current_device() || !is_aligned(signal, 2 * size) ||
      !is_aligned(spectrum, 2 * size)) {
    return CUFFT_INVALID_VALUE;
  }
  const std::vector<Access> accesses{{signal, t.rows * t.n * size, t.is_inverse()},
                                     {spectrum, t.spectrum_bytes(), true},
                                     {t.workspace, workspace_bytes, true}};
  return issue(lock_machine(), t.stream, {"an FFT", accesses, [=] { t.run(signal, spectrum); }}) ==
                 cudaSuccess
             ? CUFFT_SUCCESS
             : CUFFT_EXEC_FAILED;
}

}  // namespace
}  // namespace troupe::emulator

namespace emulator = troupe::emulator;

cufftResult cufftCreate(cufftHandle* plan) {
  static cufftHandle last = 0;
  if (!emulator::may_create("a cuFFT plan")) return CUFFT_INTERNAL_ERROR;
  const emulator::Lock lock = emulator::lock_machine();
  (*emulator::transforms)[*plan = ++last].device = emulator::current_device();
  return CUFFT_SUCCESS;
}

cufftResult cufftDestroy(cufftHandle plan) {
  const emulator::Lock lock = emulator::lock_machine();
  return emulator::transforms->erase(plan) == 1 ? CUFFT_SUCCESS : CUFFT_INVALID_PLAN;
}

cufftResult cufftSetAutoAllocation(cufftHandle /*plan*/, int allocates) {
  return allocates == 0 ? CUFFT_SUCCESS : CUFFT_NOT_SUPPORTED;
}

// NOLINTBEGIN(readability-non-const-parameter): cufft.h declares it so.
cufftResult cufftMakePlanMany64(cufftHandle plan, int rank, long long* n, long long* in_sizes,
                                long long /*in_stride*/, long long /*in_step*/,
                                long long* out_sizes, long long /*out_stride*/,
                                long long /*out_step*/, cufftType type, long long rows,
                                size_t* workspace_bytes) {
  if (rank != 1 || in_sizes != nullptr || out_sizes != nullptr) return CUFFT_NOT_SUPPORTED;
  if (*n < 1 || rows < 1) return CUFFT_INVALID_SIZE;
  *workspace_bytes = emulator::workspace_bytes;
  return emulator::with_transform(plan,
                                  [&](emulator::Transform& t) { t = {t.device, *n, rows, type}; });
}
// NOLINTEND(readability-non-const-parameter)

cufftResult cufftSetStream(cufftHandle plan, cudaStream_t stream) {
  return emulator::with_transform(plan, [&](emulator::Transform& t) { t.stream = stream; });
}

cufftResult cufftSetWorkArea(cufftHandle plan, void* workspace) {
  return emulator::with_transform(plan, [&](emulator::Transform& t) { t.workspace = workspace; });
}

cufftResult cufftExecR2C(cufftHandle plan, cufftReal* in, cufftComplex* out) {
  return emulator::execute_transform(plan, CUFFT_R2C, in, out);
}
cufftResult cufftExecD2Z(cufftHandle plan, cufftDoubleReal* in, cufftDoubleComplex* out) {
  return emulator::execute_transform(plan, CUFFT_D2Z, in, out);
}
cufftResult cufftExecC2R(cufftHandle plan, cufftComplex* in, cufftReal* out) {
  return emulator::execute_transform(plan, CUFFT_C2R, out, in);
}
cufftResult cufftExecZ2D(cufftHandle plan, cufftDoubleComplex* in, cufftDoubleReal* out) {
  return emulator::execute_transform(plan, CUFFT_Z2D, out, in);
}
