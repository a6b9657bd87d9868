#include "backend.hpp"

#include <fmt/ranges.h>

#include "attention/flash_attention.hpp"
#include "blas.hpp"
#include "check.hpp"
#include "communicator.hpp"
#include "convolution.hpp"
#include "export.hpp"
#include "fft.hpp"
#include "graph.hpp"
#include "kernels/kernels.hpp"
#include "nccl_network.hpp"
#include "scopes.hpp"
#include "transfer.hpp"
#include "troupe/tensor/autograd.hpp"

namespace troupe::gpu {
namespace {

/// Calls `kernel` with copies of `arguments` when the current stream gets to it.
template <class Kernel, class... Arguments>
void issue(Device device, Kernel kernel, const Arguments&... arguments) {
  launch(device, [=] {
    const NoGrad no_grad;  // Kernels take views of their operands.
    kernel(arguments...);
  });
}

void multiply(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate) {
  if (out.numel() == 0 || a.size(-1) == 0) {
    if (!accumulate) convert(out, 0);
  } else if (out.dtype() == DType::i64) {
    integer_matmul(out, a, b, accumulate);
  } else {
    gemm(out, a, b, accumulate);
  }
}

class CudaFusedKernels final : public FusedKernels {
 public:
  explicit CudaFusedKernels(Device device) : device_(device) {}

  void norm(const NormArgs& args, const Tensor& bias, const Tensor& out) override {
    issue(device_, gpu::norm, args, bias, out);
  }
  void norm_backward(const NormArgs& args, const Tensor& grad, const Tensor& grad_x,
                     const Tensor& grad_affine) override {
    issue(device_, gpu::norm_backward, args, grad, grad_x, grad_affine);
  }
  void attention(const AttentionArgs& args) override { issue(device_, gpu::attention, args); }
  void attention_backward(const AttentionArgs& args, const Tensor& grad,
                          const AttentionInputs& grad_inputs) override {
    issue(device_, gpu::attention_backward, args, grad, grad_inputs);
  }
  void rotate_pairs(const RotationArgs& args, const Tensor& out) override {
    issue(device_, gpu::rotate_pairs, args, out);
  }
  void cross_entropy(const CrossEntropyArgs& args, const Tensor& losses) override {
    issue(device_, gpu::cross_entropy, args, losses);
  }
  void cross_entropy_backward(const CrossEntropyArgs& args, const Tensor& grad,
                              const Tensor& grad_logits) override {
    issue(device_, gpu::cross_entropy_backward, args, grad, grad_logits);
  }
  // cuDNN's engines for tensor cores read 16 bytes of channels at a time.
  bool prefers_channels_last(DType type, int64_t in, int64_t out) const override {
    return type == DType::bf16 && in % 8 == 0 && out % 8 == 0;
  }
  void convolution(const ConvolutionArgs& args) override { issue(device_, gpu::convolution, args); }
  void sort_into_groups(const Tensor& choices, const Groups& groups) override {
    issue(device_, gpu::sort_into_groups, choices, groups);
  }
  void grouped_product(const GroupedProductArgs& args) override {
    issue(device_, gpu::grouped_product, args);
  }
  void grouped_outer_product(const Tensor& sums, const Tensor& a, const Tensor& b,
                             const Tensor& ends, bool accumulate) override {
    issue(device_, gpu::grouped_outer_product, sums, a, b, ends, accumulate);
  }
  void adamw(const AdamWArgs& args) override { issue(device_, gpu::adamw, args); }
  void sum_of_squares(const Tensor& x, const Tensor& out) override {
    issue(device_, gpu::sum_of_squares, x, out);
  }

 private:
  Device device_;
};

class CudaTransformerKernels final : public TransformerKernels {
 public:
  explicit CudaTransformerKernels(Device device) : device_(device) {}

  bool has_flash_attention(const FlashAttentionArgs& args) const override {
    return gpu::has_flash_attention(args);
  }
  void flash_attention(const FlashAttentionArgs& args) override {
    issue(device_, gpu::flash_attention, args);
  }
  void flash_attention_backward(const FlashAttentionArgs& args, const Tensor& grad,
                                const AttentionInputs& grad_inputs) override {
    issue(device_, gpu::flash_attention_backward, args, grad, grad_inputs);
  }
  void swiglu_backward(const Tensor& gate, const Tensor& up, const Tensor& grad,
                       const Tensor& grad_gate, const Tensor& grad_up) override {
    issue(device_, gpu::swiglu_backward, gate, up, grad, grad_gate, grad_up);
  }

 private:
  Device device_;
};

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int index) : gpu_(index) {}

  DeviceInfo info() override {
    const UseDevice use(device_.index);
    cudaDeviceProp properties{};
    size_t free = 0;
    size_t total = 0;
    check(cudaGetDeviceProperties(&properties, device_.index), "asking about a GPU");
    check(cudaMemGetInfo(&free, &total), "asking about a GPU");
    const auto uuid = std::bit_cast<std::array<uint8_t, sizeof(cudaUUID_t)>>(properties.uuid);
    return {.uuid = fmt::format("{:02x}", fmt::join(uuid, "")),
            .free_bytes = static_cast<int64_t>(free) + memory_stats().cached,
            .link_domain = nccl_domain()};
  }

  std::shared_ptr<Storage> allocate(int64_t bytes) override {
    const Queue& queue = Queue::current(device_);
    // Only a thread that runs the stream's work inline can be capturing. Any other thread must not
    // read the queue's mode.
    Capture* capture = current_stream(device_)->runs_inline() ? queue.mode().capture : nullptr;
    return std::make_shared<BlockStorage>(
        device_,
        capture != nullptr ? capture->allocate(bytes) : gpu_.memory().allocate(bytes, queue.lane()),
        bytes);
  }
  MemoryStats memory_stats() override { return gpu_.memory().stats(); }
  void release_cached_memory() override {
    gpu_.memory().trim();
    gpu_.pinned_memory().trim();
  }
  const StreamPtr& default_stream() override { return default_stream_; }
  std::shared_ptr<DeviceQueue> new_queue() override { return std::make_shared<Queue>(gpu_); }

  void copy(const Tensor& out, const Operand& source) override {
    issue(device_, transfer, device_, out, source);
  }
  void map(MapKernel kernel, const Tensor& out, std::vector<Operand> inputs) override {
    issue(device_, gpu::map, kernel, out, inputs);
  }
  void reduce(Reduction reduction, const Tensor& out, const Tensor& in) override {
    issue(device_, gpu::reduce, reduction, out, in);
  }
  void cumsum(const Tensor& out, const Tensor& in, bool reverse) override {
    issue(device_, gpu::cumsum, out, in, reverse);
  }
  void argsort(const Tensor& order, const Tensor& values, bool descending) override {
    issue(device_, gpu::argsort, order, values, descending);
  }
  void refuse_any(const Tensor& faults, const char* message) override {
    issue(device_, gpu::refuse_any, faults, message);
  }
  void matmul(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate) override {
    issue(device_, multiply, out, a, b, accumulate);
  }
  bool project(const ProjectionArgs& args) override {
    if (can_project(args)) issue(device_, gpu::project, args);
    return can_project(args);
  }
  void dequantize(const Tensor& out, const Tensor& blocks) override {
    issue(device_, gpu::dequantize, out, blocks);
  }
  void gather(const Tensor& out, const Tensor& source, int dim, const Tensor& index) override {
    issue(device_, gpu::gather, out, source, dim, index);
  }
  void scatter_add(const Tensor& out, int dim, const Tensor& index, const Tensor& source) override {
    issue(device_, gpu::scatter_add, out, dim, index, source);
  }
  void random(const Tensor& out, const RandomDraw& draw, Distribution distribution) override {
    issue(device_, gpu::random, out, draw, distribution);
  }
  void fft(const Tensor& signal, const Tensor& spectrum, bool inverse) override {
    issue(device_, gpu::fft, signal, spectrum, inverse);
  }
  FusedKernels* fused(DType dtype) override {
    return dtype == DType::f32 || dtype == DType::bf16 ? &fused_ : nullptr;
  }
  TransformerKernels* transformer_kernels(DType dtype) override {
    return fused(dtype) != nullptr ? &transformer_ : nullptr;
  }

  void rehearse(const Work& work) override {
    Queue::current(device_).run_in({.rehearsing = true}, work);
  }
  std::unique_ptr<Recording> capture(const Work& work) override {
    return Capture::record(Queue::current(device_), work);
  }
  void branch(const Tensor& condition, const Work& then, const Work& otherwise) override {
    if (Capture* capture = open_capture("branch")) {
      capture->branch(condition, then, otherwise);
    } else {
      then();
      otherwise();
    }
  }
  void loop(const Tensor& condition, const Work& body) override {
    Capture* capture = open_capture("loop");
    capture != nullptr ? capture->loop(condition, body) : body();
  }

  std::string communicator_id() override {
    const UseDevice use(device_.index);
    return new_communicator_id();
  }
  std::unique_ptr<Communicator> communicator(const std::string& id, int rank, int ranks) override {
    return new_communicator(device_, id, rank, ranks);
  }
  ExportedTensor export_tensor(const Tensor& x) override { return gpu::export_tensor(x); }
  bool import_tensor(const Tensor& out, const std::string& handle) override {
    return gpu::import_tensor(out, handle);
  }

 private:
  /// Null in a rehearsal.
  Capture* open_capture(std::string_view operation) const {
    const Queue::Mode& mode = Queue::current(device_).mode();
    if (!mode.rehearsing && mode.capture == nullptr) {
      throw Error("{}: no graph is being captured on {}", operation, device_);
    }
    return mode.capture;
  }

  Gpu gpu_;
  Device device_ = gpu_.device();
  StreamPtr default_stream_ = direct_stream(device_, std::make_shared<Queue>(gpu_));
  CudaFusedKernels fused_{device_};
  CudaTransformerKernels transformer_{device_};
};

}  // namespace

std::unique_ptr<Backend> new_backend(int index) { return std::make_unique<CudaBackend>(index); }

}  // namespace troupe::gpu
