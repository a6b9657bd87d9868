#include "cpu/backend.hpp"

#include "cpu/pool.hpp"

namespace troupe::cpu {
namespace {

class SynchronousStream final : public Stream {
 public:
  Device device() const override { return {}; }
  bool runs_inline() const override { return true; }
  void enqueue(Job job) override { job(); }
  void wait(const Event& event) override { event.wait(); }
  void synchronize() override {}

  Event record() override {
    Event event;
    event.complete();
    return event;
  }
};

class CpuFusedKernels final : public FusedKernels {
 public:
  void norm(const NormArgs& args, const Tensor& bias, const Tensor& out) override {
    launch([=] { cpu::norm(args, bias, out); });
  }
  void norm_backward(const NormArgs& args, const Tensor& grad, const Tensor& grad_x,
                     const Tensor& grad_affine) override {
    launch([=] { cpu::norm_backward(args, grad, grad_x, grad_affine); });
  }
  void attention(const AttentionArgs& args) override {
    launch([=] { cpu::attention(args); });
  }
  void attention_backward(const AttentionArgs& args, const Tensor& grad,
                          const AttentionInputs& grad_inputs) override {
    launch([=] { cpu::attention_backward(args, grad, grad_inputs); });
  }
  void cross_entropy(const CrossEntropyArgs& args, const Tensor& losses) override {
    launch([=] { cpu::cross_entropy(args, losses); });
  }
  void cross_entropy_backward(const CrossEntropyArgs& args, const Tensor& grad,
                              const Tensor& grad_logits) override {
    launch([=] { cpu::cross_entropy_backward(args, grad, grad_logits); });
  }
  void convolution(const ConvolutionArgs& args) override {
    launch([=] { cpu::convolution(args); });
  }
  void adamw(const AdamWArgs& args) override {
    launch([=] { cpu::adamw(args); });
  }
  void sum_of_squares(const Tensor& x, const Tensor& out) override {
    launch([=] { cpu::sum_of_squares(x, out); });
  }
};

class CpuBackend final : public Backend {
 public:
  std::shared_ptr<Storage> allocate(int64_t bytes) override { return pool_.allocate(bytes); }
  MemoryStats memory_stats() override { return pool_.stats(); }
  void release_cached_memory() override { pool_.trim(); }
  const StreamPtr& default_stream() override { return stream_; }
  FusedKernels* fused(DType dtype) override { return dtype == DType::f32 ? &fused_ : nullptr; }

  void copy(const Tensor& out, const Operand& source) override {
    launch([=] { cpu::copy(out, source); });
  }
  void map(MapKernel kernel, const Tensor& out, std::vector<Operand> inputs) override {
    launch([=, inputs = std::move(inputs)] { cpu::map(kernel, out, inputs); });
  }
  void reduce(Reduction reduction, const Tensor& out, const Tensor& in) override {
    launch([=] { cpu::reduce(reduction, out, in); });
  }
  void matmul(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate) override {
    launch([=] { cpu::matmul(out, a, b, accumulate); });
  }
  void gather(const Tensor& out, const Tensor& source, int dim, const Tensor& index) override {
    launch([=] { cpu::gather(out, source, dim, index); });
  }
  void scatter_add(const Tensor& out, int dim, const Tensor& index, const Tensor& source) override {
    launch([=] { cpu::scatter_add(out, dim, index, source); });
  }
  void random(const Tensor& out, const RandomDraw& draw, Distribution distribution) override {
    launch([=] { cpu::random(out, draw, distribution); });
  }

 private:
  Pool pool_;
  StreamPtr stream_ = std::make_shared<SynchronousStream>();
  CpuFusedKernels fused_;
};

}  // namespace

Backend& backend() {
  // Never destroyed, since tensors with static lifetime go back to its pool after main returns.
  static auto* const instance = new CpuBackend;
  return *instance;
}

}  // namespace troupe::cpu
