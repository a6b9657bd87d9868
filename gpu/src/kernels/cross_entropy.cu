#include "kernels/kernels.hpp"
#include "kernels/softmax.cuh"

namespace troupe::gpu {
namespace {

template <class T>
struct Classes {
  Span<const T> logits;
  Span<const int64_t> targets;
  int64_t count, ignore_index;

  Classes(Work& work, const CrossEntropyArgs& args)
      : logits(work.reads<T>(args.logits)),
        targets(work.reads<int64_t>(args.targets)),
        count(args.logits.size(1)),
        ignore_index(args.ignore_index) {}
};

template <class T>
__global__ void cross_entropy_kernel(Classes<T> classes, Span<float> normalizers,
                                     Span<float> losses, Fault* fault) {
  each_row(classes.targets.size, [&](int64_t row) {
    const int64_t first = row * classes.count;
    const int64_t target = at(classes.targets, row);
    const bool counts = target != classes.ignore_index &&
                        expect_index(fault, Fault::Kind::target, target, classes.count);
    const Normalizer by =
        counts ? team_normalizer(classes.logits, first, classes.count) : Normalizer{};
    if (!leads_team()) return;
    store_normalizer(normalizers, row, by);
    at(losses, row) =
        counts ? by.peak - cast<float>(at(classes.logits, first + target)) + by.log_mass : 0;
  });
}

template <class T>
__global__ void cross_entropy_backward_kernel(Classes<T> classes, Span<const float> normalizers,
                                              Span<const float> grad, Span<T> grad_logits) {
  each_row(classes.targets.size, [&](int64_t row) {
    const int64_t target = at(classes.targets, row);
    const Normalizer by = load_normalizer(normalizers, row);
    const float scale = at(grad, row);
    each_pack(classes.count, [&](int64_t j, int64_t left) {
      const Run run{row * classes.count + j, left};
      Pack<float> x{};
      if (target != classes.ignore_index) {
        x = load(classes.logits, run);
        for (int k = 0; k < pack_size; ++k) {
          x[k] = scale * softmax_weight(x[k], by) - (j + k == target ? scale : 0);
        }
      }
      store(grad_logits, run, x);
    });
  });
}

}  // namespace

void cross_entropy(const CrossEntropyArgs& args, const Tensor& losses) {
  with_fused_type(args.logits.dtype(), [&]<class T>(T) {
    Work work(losses.device());
    start(work, "cross_entropy", cross_entropy_kernel<T>,
          teams_for(args.logits.size(0), args.logits.size(1)), Classes<T>(work, args),
          work.writes<float>(args.normalizers), work.writes<float>(losses), work.fault());
  });
}

void cross_entropy_backward(const CrossEntropyArgs& args, const Tensor& grad,
                            const Tensor& grad_logits) {
  with_fused_type(args.logits.dtype(), [&]<class T>(T) {
    Work work(grad.device());
    start(work, "cross_entropy", cross_entropy_backward_kernel<T>,
          teams_for(args.logits.size(0), args.logits.size(1)), Classes<T>(work, args),
          work.reads<float>(args.normalizers), work.reads<float>(grad),
          work.writes<T>(grad_logits));
  });
}

}  // namespace troupe::gpu
