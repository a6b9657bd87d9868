#include "cpu/backend.hpp"

#include "core/capture.hpp"
#include "cpu/arguments.hpp"
#include "cpu/machine/free_memory.hpp"
#include "cpu/pool.hpp"
#include "cpu/recorder.hpp"

namespace troupe::cpu {
namespace {

template <auto Kernel, class... Args>
void submit(Args... args) {
  if (Recorder::current() != nullptr) (replace_tensors(args, Recorder::unowned), ...);
  launch([... args = std::move(args)] { Kernel(args...); });
}

/// For a kernel that computes only in f32, and may be given bf16.
template <auto Kernel, class... Args>
void submit_widened(Tensors written, const Args&... args) {
  submit<run_widened<Kernel, Args...>>(std::move(written), args...);
}

class CpuFusedKernels final : public FusedKernels {
 public:
  void norm(const NormArgs& args, const Tensor& bias, const Tensor& out) override {
    submit_widened<cpu::norm>({out}, args, bias, out);
  }
  void norm_backward(const NormArgs& args, const Tensor& grad, const Tensor& grad_x,
                     const Tensor& grad_affine) override {
    submit_widened<cpu::norm_backward>({grad_x}, args, grad, grad_x, grad_affine);
  }
  void attention(const AttentionArgs& args) override {
    submit_widened<cpu::attention>({args.out}, args);
  }
  void attention_backward(const AttentionArgs& args, const Tensor& grad,
                          const AttentionInputs& grad_inputs) override {
    submit_widened<cpu::attention_backward>({grad_inputs.query, grad_inputs.key, grad_inputs.value},
                                            args, grad, grad_inputs);
  }
  void rotate_pairs(const RotationArgs& args, const Tensor& out) override {
    submit_widened<cpu::rotate_pairs>({out}, args, out);
  }
  void cross_entropy(const CrossEntropyArgs& args, const Tensor& losses) override {
    submit_widened<cpu::cross_entropy>({}, args, losses);
  }
  void cross_entropy_backward(const CrossEntropyArgs& args, const Tensor& grad,
                              const Tensor& grad_logits) override {
    submit_widened<cpu::cross_entropy_backward>({grad_logits}, args, grad, grad_logits);
  }
  void convolution(const ConvolutionArgs& args) override {
    submit_widened<cpu::convolution>({args.parts[args.wanted]}, args);
  }
  void sort_into_groups(const Tensor& choices, const Groups& groups) override {
    submit<cpu::sort_into_groups>(choices, groups);
  }
  void grouped_product(const GroupedProductArgs& args) override {
    submit<cpu::grouped_product>(args);
  }
  void grouped_outer_product(const Tensor& sums, const Tensor& a, const Tensor& b,
                             const Tensor& ends, bool accumulate) override {
    submit<cpu::grouped_outer_product>(sums, a, b, ends, accumulate);
  }
  void adamw(const AdamWArgs& args) override { submit<cpu::adamw>(args); }
  void sum_of_squares(const Tensor& x, const Tensor& out) override {
    submit<cpu::sum_of_squares>(x, out);
  }
};

class CpuImageKernels final : public ImageKernels {
 public:
  void batch_norm(const BatchNormArgs& args, const Tensor& shift, const Tensor& out) override {
    submit<cpu::batch_norm>(args, shift, out);
  }
  void batch_norm_backward(const BatchNormArgs& args, const Tensor& grad, const Tensor& grad_x,
                           const Tensor& grad_affine) override {
    submit<cpu::batch_norm_backward>(args, grad, grad_x, grad_affine);
  }
  void max_pool(const Tensor& images, const Window& window, const Tensor& out,
                const Tensor& pixels) override {
    submit<cpu::max_pool>(images, window, out, pixels);
  }
};

class CpuRecurrenceKernels final : public RecurrenceKernels {
 public:
  void causal_filter(const CausalFilterArgs& args, const Tensor& out) override {
    submit<cpu::causal_filter>(args, out);
  }
  void delta_rule(const DeltaRuleArgs& args, const Tensor& out) override {
    submit<cpu::delta_rule>(args, out);
  }
  void delta_rule_backward(const DeltaRuleArgs& args, const Tensor& grad,
                           const DeltaRuleInputs& grads) override {
    submit<cpu::delta_rule_backward>(args, grad, grads);
  }
};

class CpuBackend final : public Backend {
 public:
  DeviceInfo info() override { return {"cpu", free_memory()}; }

  std::shared_ptr<Storage> allocate(int64_t bytes) override {
    Recorder* recorder = Recorder::current();
    return recorder != nullptr ? recorder->allocate(bytes) : pool_.allocate(bytes);
  }
  MemoryStats memory_stats() override { return pool_.stats(); }
  void release_cached_memory() override { pool_.trim(); }
  const StreamPtr& default_stream() override { return stream_; }
  std::shared_ptr<DeviceQueue> new_queue() override { return nullptr; }

  FusedKernels* fused(DType dtype) override {
    return dtype == DType::f32 || dtype == DType::bf16 ? &fused_ : nullptr;
  }
  ImageKernels* image_kernels(DType dtype) override {
    return dtype == DType::f32 ? &images_ : nullptr;
  }
  RecurrenceKernels* recurrence_kernels(DType dtype) override {
    return dtype == DType::f32 ? &recurrences_ : nullptr;
  }

  void copy(const Tensor& out, const Operand& source) override { submit<cpu::copy>(out, source); }
  void map(MapKernel kernel, const Tensor& out, std::vector<Operand> inputs) override {
    submit<cpu::map>(kernel, out, std::move(inputs));
  }
  void reduce(Reduction reduction, const Tensor& out, const Tensor& in) override {
    submit<cpu::reduce>(reduction, out, in);
  }
  void dequantize(const Tensor& out, const Tensor& blocks) override {
    submit<dequantize_rows>(out, blocks);
  }
  void cumsum(const Tensor& out, const Tensor& in, bool reverse) override {
    submit<cpu::cumsum>(out, in, reverse);
  }
  void argsort(const Tensor& order, const Tensor& values, bool descending) override {
    submit<cpu::argsort>(order, values, descending);
  }
  void refuse_any(const Tensor& faults, const char* message) override {
    submit<cpu::refuse_any>(faults, message);
  }
  void matmul(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate) override {
    submit<cpu::matmul>(out, a, b, accumulate);
  }
  bool project(const ProjectionArgs& args) override {
    submit<cpu::project>(args);
    return true;
  }
  void gather(const Tensor& out, const Tensor& source, int dim, const Tensor& index) override {
    submit<cpu::gather>(out, source, dim, index);
  }
  void scatter_add(const Tensor& out, int dim, const Tensor& index, const Tensor& source) override {
    submit<cpu::scatter_add>(out, dim, index, source);
  }
  void random(const Tensor& out, const RandomDraw& draw, Distribution distribution) override {
    submit<cpu::random>(out, draw, distribution);
  }
  void fft(const Tensor& signal, const Tensor& spectrum, bool inverse) override {
    submit<cpu::fft>(signal, spectrum, inverse);
  }

  void rehearse(const Work& work) override { capture(work); }
  std::unique_ptr<Recording> capture(const Work& work) override {
    return Recorder::capture(pool_, work);
  }
  void branch(const Tensor& condition, const Work& then, const Work& otherwise) override {
    recorder().branch(condition, then, otherwise);
  }
  void loop(const Tensor& condition, const Work& body) override {
    recorder().loop(condition, body);
  }

  std::string communicator_id() override { only_between_gpus(); }
  std::unique_ptr<Communicator> communicator(const std::string& /*id*/, int /*rank*/,
                                             int /*ranks*/) override {
    only_between_gpus();
  }
  ExportedTensor export_tensor(const Tensor& /*x*/) override { only_between_gpus(); }
  bool import_tensor(const Tensor& /*out*/, const std::string& /*handle*/) override {
    only_between_gpus();
  }

  std::shared_ptr<Storage> allocate_unplanned(int64_t bytes) { return pool_.allocate(bytes); }

 private:
  static Recorder& recorder() {
    if (Recorder::current() == nullptr) throw Error("a branch or a loop needs an open capture");
    return *Recorder::current();
  }

  [[noreturn]] static void only_between_gpus() {
    throw Error(
        "only GPUs have communicators and exported memory; tensors on the CPU travel in messages");
  }

  Pool pool_;
  StreamPtr stream_ = direct_stream({}, nullptr);
  CpuFusedKernels fused_;
  CpuImageKernels images_;
  CpuRecurrenceKernels recurrences_;
};

// Never destroyed, since tensors with static lifetime go back to its pool after main returns.
CpuBackend& the_backend() {
  static auto* const instance = new CpuBackend;
  return *instance;
}

}  // namespace

Backend& backend() { return the_backend(); }

Tensor host_filled(const Shape& shape, DType dtype,
                   const std::function<void(const Tensor&)>& fill) {
  Tensor host(the_backend().allocate_unplanned(shape.product() * size_of(dtype)), dtype, shape,
              contiguous_strides(shape));
  fill(host);
  if (Recorder::current() != nullptr) return host.clone();
  note_made(host.storage());
  return host;
}

}  // namespace troupe::cpu
