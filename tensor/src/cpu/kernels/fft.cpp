// Fourier transforms through KissFFT, in f64 whatever the tensors hold: it works out its twiddle
// factors in the type that it computes in, and in f32 they are off for long signals.

#include <complex>
#include <vector>

#include <kissfft/kissfft.hh>

#include "cpu/backend.hpp"
#include "cpu/parallel.hpp"

namespace troupe::cpu {
namespace {

template <class T>
void fft_rows(T* signals, T* spectra, int64_t n, int64_t rows, bool inverse) {
  const kissfft<double> plan(n, inverse);
  std::vector<std::complex<double>> from(n);
  std::vector<std::complex<double>> to(n);
  const int64_t frequencies = n / 2 + 1;
  for (int64_t row = 0; row < rows; ++row) {
    T* signal = signals + row * n;
    T* pairs = spectra + row * frequencies * 2;
    if (inverse) {
      for (int64_t k = 0; k < frequencies; ++k) from[k] = {pairs[2 * k], pairs[2 * k + 1]};
      for (int64_t k = frequencies; k < n; ++k) from[k] = std::conj(from[n - k]);
      plan.transform(from.data(), to.data());
      for (int64_t i = 0; i < n; ++i) signal[i] = static_cast<T>(to[i].real());
    } else {
      std::copy_n(signal, n, from.begin());
      plan.transform(from.data(), to.data());
      for (int64_t k = 0; k < frequencies; ++k) {
        pairs[2 * k] = static_cast<T>(to[k].real());
        pairs[2 * k + 1] = static_cast<T>(to[k].imag());
      }
    }
  }
}

template <class T>
void fft_as(const Tensor& signal, const Tensor& spectrum, bool inverse) {
  const int64_t n = signal.size(1);
  parallel_for(signal.size(0), 16 * n, [&](int64_t begin, int64_t end) {
    fft_rows(signal.data<T>() + begin * n, spectrum.data<T>() + begin * spectrum.size(1) * 2, n,
             end - begin, inverse);
  });
}

}  // namespace

void fft(const Tensor& signal, const Tensor& spectrum, bool inverse) {
  (signal.dtype() == DType::f64 ? fft_as<double> : fft_as<float>)(signal, spectrum, inverse);
}

}  // namespace troupe::cpu
