#pragma once

#include <cstdint>
#include <optional>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// The discrete Fourier transform of real signals, unscaled: [..., n] gives [..., n / 2 + 1, 2],
/// the real and imaginary parts of the frequencies from 0 up.
Tensor rfft(const Tensor& x);

struct StftOptions {
  /// From one frame to the next; by default a quarter of a frame.
  std::optional<int64_t> hop;
  /// [frame], to multiply each frame by; by default ones.
  Tensor window;
  /// Reflects half a frame at both ends, so that frame t has its middle at t * hop.
  bool centred = true;
};

/// The short-time Fourier transform: [..., length] gives [..., frame / 2 + 1, frames, 2].
Tensor stft(const Tensor& x, int64_t frame, const StftOptions& options = {});

}  // namespace troupe
