#include "fft.hpp"

#include <cufft.h>

#include "plan_cache.hpp"
#include "scopes.hpp"

namespace troupe::gpu {
namespace {

void check_fft(cufftResult status) {
  if (status != CUFFT_SUCCESS)
    throw Error("fft: cuFFT failed with status {}", static_cast<int>(status));
}

/// Its work area comes from the caching allocator at each launch, so streams can share the plan.
struct FftPlan : RunnablePlan {
  FftPlan(int64_t rows, int64_t n, cufftType type) {
    check_fft(cufftCreate(&handle));
    long long size = n;
    cufftResult status = cufftSetAutoAllocation(handle, 0);
    if (status == CUFFT_SUCCESS) {
      status = cufftMakePlanMany64(handle, 1, &size, nullptr, 1, 0, nullptr, 1, 0, type, rows,
                                   &workspace_bytes);
    }
    if (status != CUFFT_SUCCESS) cufftDestroy(handle);
    check_fft(status);
  }
  FftPlan(const FftPlan&) = delete;
  FftPlan& operator=(const FftPlan&) = delete;
  ~FftPlan() {
    const OutsideCapture outside;
    cufftDestroy(handle);
  }

  cufftHandle handle = 0;
  size_t workspace_bytes = 0;
  std::mutex mutex;
};

template <class Real, class Complex>
void transform(const Tensor& signal, const Tensor& spectrum, cufftType type, auto execute) {
  static auto* const plans = new PlanCache<FftPlan>("a cuFFT plan");
  const int64_t rows = signal.size(0);
  const int64_t n = signal.size(1);
  Work work(signal.device());
  FftPlan& plan = plans->find_to_run(work, {rows, n}, rows, n, type);
  if (work.is_skipped()) return;

  const std::scoped_lock lock(plan.mutex);
  check_fft(cufftSetStream(plan.handle, work.stream()));
  if (void* room = work.workspace(static_cast<int64_t>(plan.workspace_bytes))) {
    check_fft(cufftSetWorkArea(plan.handle, room));
  }
  Complex* bins = work.writes<Complex>(spectrum).data;
  if constexpr (std::is_invocable_v<decltype(execute), cufftHandle, Complex*, Real*>) {
    check_fft(execute(plan.handle, bins, work.writes<Real>(signal).data));
  } else {
    check_fft(execute(plan.handle, const_cast<Real*>(work.reads<Real>(signal).data), bins));
  }
}

}  // namespace

void fft(const Tensor& signal, const Tensor& spectrum, bool inverse) {
  if (signal.dtype() == DType::f32) {
    inverse ? transform<float, cufftComplex>(signal, spectrum, CUFFT_C2R, cufftExecC2R)
            : transform<float, cufftComplex>(signal, spectrum, CUFFT_R2C, cufftExecR2C);
  } else {
    inverse ? transform<double, cufftDoubleComplex>(signal, spectrum, CUFFT_Z2D, cufftExecZ2D)
            : transform<double, cufftDoubleComplex>(signal, spectrum, CUFFT_D2Z, cufftExecD2Z);
  }
}

}  // namespace troupe::gpu
