// Copying within a device and between two, and the members of Tensor that copy into new memory.

#include "core/block_bytes.hpp"
#include "core/capture.hpp"
#include "core/layout.hpp"
#include "troupe/tensor/autograd.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/copy_wait.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe {
namespace {

void upload(const Tensor& out, const Tensor& host) {
  const StreamPtr& stream = current_stream(out.device());
  // A stream with a thread reads the source later, and by then the caller may have changed it.
  const Tensor source = stream->runs_inline() ? host : host.detach().clone();
  if (!current_stream()->runs_inline()) wait_stream(stream, current_stream());
  backend(out.device()).copy(out, source);
}

void download(const Tensor& host, const Tensor& source) {
  const StreamPtr& stream = current_stream(source.device());
  if (current_stream()->runs_inline()) {
    backend(source.device()).copy(host, source);
    stream->synchronize();
    return;
  }
  wait_stream(stream, current_stream());
  backend(source.device()).copy(host, source);
  wait_stream(current_stream(), stream);
}

Tensor copy_as(const Tensor& x, TensorOptions options) {
  const Tensor out = empty(x.shape(), options);
  transfer(out, x);
  return autograd::record(
      "copy", {x}, out,
      [from = x.options()](const Tensor& grad, autograd::Needs) -> autograd::Gradients {
        return {grad.to(from)};
      });
}

void expect_same_blocks(const Tensor& out, const Operand& source) {
  if (out.dtype() != source.dtype()) {
    throw TypeError("copy: {} does not convert to {}; use quantize() or dequantize()",
                    source.dtype(), out.dtype());
  }
}

}  // namespace

void transfer(const Tensor& out, const Operand& source) {
  if (is_quantized(out.dtype()) || is_quantized(source.dtype())) {
    expect_same_blocks(out, source);
    transfer(block_bytes(out), block_bytes(source.tensor()));
    return;
  }
  const Device to = out.device();
  const Device from = source.is_tensor() ? source.tensor().device() : to;
  if (from == to) {
    backend(to).copy(out, source);
    return;
  }
  refuse_capture(from, "copy to another device", "return the tensor, and copy it afterwards");
  if (from.is_cpu()) {
    if (const Capture* capture = Capture::on(to))
      capture->expect_within_reach("copy", source.tensor());
    upload(out, source.tensor());
    return;
  }
  refuse_capture(to, "copy from another device", "copy the tensor beforehand");
  if (to.is_cpu()) {
    download(out, source.tensor());
    return;
  }
  wait_stream(current_stream(to), current_stream(from));
  backend(to).copy(out, source);
  wait_stream(current_stream(from), current_stream(to));
}

Tensor Tensor::clone() const { return copy_as(*this, options()); }

Tensor Tensor::to(TensorOptions options) const {
  return options.dtype == dtype() && options.device == device() ? *this : copy_as(*this, options);
}

}  // namespace troupe
