// Only contiguous bytes cross the bus. They pass through pinned memory, from which the device
// copies them while the host goes on.

#include "transfer.hpp"

#include <cstring>

#include "check.hpp"
#include "kernels/kernels.hpp"
#include "layout.hpp"
#include "queue.hpp"
#include "troupe/tensor/creation.hpp"
#include "work.hpp"

namespace troupe::gpu {
namespace {

constexpr int64_t chunk_bytes = 16 << 20;  // So that a large tensor need not pin its whole size.

/// `x` itself if it is contiguous and of this type, and otherwise new memory that is.
Tensor packed_like(const Tensor& x, DType dtype) {
  return x.is_contiguous() && x.dtype() == dtype ? x : empty(x.shape(), {dtype, x.device()});
}

/// Converts within the host or within one GPU, without going through a threaded stream.
void convert_locally(const Tensor& out, const Tensor& source) {
  if (out.is(source)) return;
  if (out.device().is_cuda()) {
    convert(out, source);
  } else {
    const UseStream synchronous(default_stream());
    backend({}).copy(out, source);
  }
}

void upload(const Tensor& out, const Tensor& source) {
  const Tensor from = packed_like(source, out.dtype());
  const Tensor to = packed_like(out, out.dtype());
  convert_locally(from, source);
  for (int64_t done = 0; done < out.bytes(); done += chunk_bytes) {
    Work work(out.device());
    if (work.is_rehearsal()) return;
    const int64_t bytes = std::min(chunk_bytes, out.bytes() - done);
    const void* staged = std::memcpy(work.staging(bytes), from.raw_data() + done, bytes);
    check(cudaMemcpyAsync(work.writes<std::byte>(to).data + done, staged, bytes,
                          cudaMemcpyHostToDevice, work.stream()),
          "copying to a GPU");
  }
  convert_locally(out, to);
}

void download(const Tensor& out, const Tensor& source) {
  Queue& queue = Queue::current(source.device());
  queue.expect_live("reading a tensor on the host");
  const Tensor from = packed_like(source, out.dtype());
  const Tensor to = packed_like(out, out.dtype());
  convert_locally(from, source);
  for (int64_t done = 0; done < out.bytes(); done += chunk_bytes) {
    Work work(source.device());
    const int64_t bytes = std::min(chunk_bytes, out.bytes() - done);
    std::byte* staged = work.staging(bytes);
    check(cudaMemcpyAsync(staged, work.reads<std::byte>(from).data + done, bytes,
                          cudaMemcpyDeviceToHost, work.stream()),
          "copying from a GPU");
    queue.mark()->synchronize();
    std::memcpy(to.raw_data() + done, staged, bytes);
  }
  convert_locally(out, to);
}

// No kernel may be launched on the other GPU's stream to pack the source, so a strided view is
// copied with its gaps.
void fetch_from_peer(const Tensor& out, const Tensor& source) {
  Queue& queue = Queue::current(out.device());
  queue.expect_live("copying between GPUs");
  queue.gpu().enable_peer_access(source.device().index);
  const int64_t bytes = extent(source);
  const bool direct =
      out.is_contiguous() && source.is_contiguous() && out.dtype() == source.dtype();
  const Tensor to = direct ? out
                           : Tensor(backend(out.device()).allocate(bytes), source.dtype(),
                                    source.shape(), source.strides());
  Work work(out.device());
  check(cudaMemcpyPeerAsync(work.writes<std::byte>(to).data, out.device().index,
                            work.reads<std::byte>(source).data, source.device().index, bytes,
                            work.stream()),
        "copying between GPUs");
  convert_locally(out, to);
}

}  // namespace

void transfer(Device device, const Tensor& out, const Operand& source) {
  if (out.numel() == 0) return;
  const Device from = source.is_tensor() ? source.tensor().device() : device;
  if (out.device().is_cpu()) {
    download(out, source.tensor());
  } else if (from == device) {
    convert(out, source);
  } else if (from.is_cpu()) {
    upload(out, source.tensor());
  } else {
    fetch_from_peer(out, source.tensor());
  }
}

}  // namespace troupe::gpu
