#include "troupe/tensor/spectral.hpp"

#include "core/layout.hpp"
#include "ops/operand_types.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe {
namespace {

using autograd::Gradients;
using autograd::Needs;

/// The inverse transform counts each frequency twice, once for its mirror image, except 0 and n /
/// 2, which are real. These [n / 2 + 1, 2] factors undo that, and so turn the inverse into the
/// transpose of the forward transform.
Tensor unmirroring(int64_t n, TensorOptions options) {
  const Tensor factors = full({n / 2 + 1, 2}, 0.5, options);
  for (const int64_t frequency : {int64_t{0}, n % 2 == 0 ? n / 2 : 0}) {
    factors[frequency][0].copy_(1);
    factors[frequency][1].copy_(0);
  }
  return factors;
}

int64_t signal_length(std::string_view name, const Tensor& x) {
  expect_floating(name, x);
  if (x.rank() == 0 || x.size(-1) == 0) throw ShapeError("{}: {} has no samples", name, x.shape());
  return x.size(-1);
}

/// `x` with `margin` samples mirrored at each end, about its first and last samples.
Tensor reflected(const Tensor& x, int64_t margin) {
  if (margin == 0) return x;
  const Tensor backwards = arange(margin - 1, -1, -1, x.device());
  const auto mirror = [&](int64_t start) {
    return index_select(x.narrow(-1, start, margin), -1, backwards);
  };
  return cat({mirror(1), x, mirror(x.size(-1) - 1 - margin)}, -1);
}

/// A view without history, [..., frames, frame], in which the frames may overlap.
Tensor frames_of(const Tensor& x, int64_t frame, int64_t hop) {
  Shape shape = x.shape();
  Strides strides = x.strides();
  shape.back() = (x.size(-1) - frame) / hop + 1;
  shape.push_back(frame);
  strides.back() *= std::min(hop, x.size(-1));
  strides.push_back(x.stride(-1));
  return {x.storage(), x.dtype(), shape, strides, x.offset()};
}

Tensor framed(const Tensor& x, int64_t frame, int64_t hop) {
  const auto backward = [=, shape = x.shape()](const Tensor& grad, Needs) -> Gradients {
    const Tensor sums = zeros(shape, {compute_type(grad.dtype()), grad.device()});
    // One hop of every frame at a time, since those pieces never overlap.
    for (int64_t start = 0, width = std::min(hop, frame); start < frame; start += width) {
      frames_of(sums, frame, hop).slice(-1, start, start + width) +=
          grad.slice(-1, start, start + width);
    }
    return {sums};
  };
  return autograd::record("stft", {x}, frames_of(x, frame, hop), backward);
}

}  // namespace

Tensor rfft(const Tensor& x) {
  const int64_t n = signal_length("rfft", x);
  const TensorOptions compute{compute_type(x.dtype()), x.device()};
  Tensor signal = as_rows(x.detach().to(compute).contiguous());
  if (signal.offset() != 0) signal = signal.clone();
  const Tensor spectrum = empty({signal.size(0), n / 2 + 1, 2}, compute);
  if (x.numel() > 0) backend(x.device()).fft(signal, spectrum, false);

  const auto backward = [n, compute, shape = x.shape()](const Tensor& grad, Needs) -> Gradients {
    const Tensor weighted =
        (grad * unmirroring(n, compute)).view({shape.product() / n, n / 2 + 1, 2});
    const Tensor grad_x = empty(shape, compute);
    if (grad_x.numel() > 0) backend(compute.device).fft(as_rows(grad_x), weighted, true);
    return {grad_x};
  };
  Shape shape = x.shape();
  shape.back() = n / 2 + 1;
  shape.push_back(2);
  return autograd::record("rfft", {x}, spectrum.view(shape).to(x.dtype()), backward);
}

Tensor stft(const Tensor& x, int64_t frame, const StftOptions& options) {
  const int64_t length = signal_length("stft", x);
  const int64_t hop = options.hop.value_or(std::max<int64_t>(frame / 4, 1));
  if (frame < 1 || hop < 1) {
    throw ShapeError("stft: the frame is {} and the hop {}, but both must be positive", frame, hop);
  }
  const int64_t margin = options.centred ? frame / 2 : 0;
  if (margin >= length || frame > length + 2 * margin) {
    throw ShapeError("stft: {} samples are too few for frames of {}; use shorter frames", length,
                     frame);
  }

  Tensor frames = framed(reflected(x, margin), frame, hop);
  if (const Tensor& window = options.window; window.defined()) {
    if (window.shape() != Shape{frame}) {
      throw ShapeError("stft: the window {} does not fit frames of {}", window.shape(), frame);
    }
    expect_same_options("stft", x, window);
    frames = frames * window;
  }
  return rfft(frames).transpose(-3, -2);
}

}  // namespace troupe
