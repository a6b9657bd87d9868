// Convolution in bf16 on a processor that has instructions for it, through oneDNN. Its kernels want
// the channels last or in blocks, so a tensor is reordered on its way in or out. The bits depend on
// the processor and the threads.

#include <algorithm>
#include <map>
#include <mutex>
#include <optional>
#include <tuple>

#include "cpu/backend.hpp"
#include "cpu/dnnl.hpp"

namespace troupe::cpu {
namespace {

using Format = dnnl::memory::format_tag;
using Role = ConvolutionArgs::Part;

/// The layout of one part: Troupe's row-major layout if `plain`, and otherwise the layout that
/// oneDNN is asked to compute in.
MemoryLayout layout_of(const ConvolutionArgs& args, Role role, bool plain) {
  const Shape& shape = args.parts[role].shape();
  dnnl::memory::dims sizes(shape.begin(), shape.end());
  if (role == Role::weight && args.groups > 1) {
    sizes[0] /= args.groups;
    sizes.insert(sizes.begin(), args.groups);
  }
  const Format row_major = sizes.size() == 4 ? Format::abcd : Format::abcde;
  return {sizes, dnnl_type(args.parts[role]), plain ? row_major : Format::any};
}

/// The implementation that oneDNN chooses.
dnnl::primitive_desc describe_convolution(const ConvolutionArgs& args) {
  const auto& [down, across] = args.window;
  const dnnl::memory::dims strides{down.stride, across.stride};
  const dnnl::memory::dims gaps{down.dilation - 1, across.dilation - 1};
  const dnnl::memory::dims padding{down.padding, across.padding};
  const std::tuple problem(dnnl::algorithm::convolution_direct, layout_of(args, Role::input, false),
                           layout_of(args, Role::weight, false),
                           layout_of(args, Role::output, false), strides, gaps, padding, padding);

  auto forward = describe_pass<dnnl::convolution_forward>(
      own_scratch(), std::tuple_cat(std::tuple(dnnl::prop_kind::forward_training), problem));
  if (args.wanted == Role::output) return forward;
  if (args.wanted == Role::input) {
    return describe_pass<dnnl::convolution_backward_data>(own_scratch(), problem, forward);
  }
  return describe_pass<dnnl::convolution_backward_weights>(own_scratch(), problem, forward);
}

/// What oneDNN calls each part, for each part that may be wanted.
constexpr std::array<std::array<int, 3>, 3> argument_names{{
    {DNNL_ARG_DIFF_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DIFF_DST},
    {DNNL_ARG_SRC, DNNL_ARG_DIFF_WEIGHTS, DNNL_ARG_DIFF_DST},
    {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST},
}};

/// The primitives for one set of shapes and one thread budget.
class CompiledConvolution {
 public:
  CompiledConvolution(const ConvolutionArgs& args, const dnnl::primitive_desc& description)
      : convolution_(description) {
    for (const Role role : {Role::input, Role::weight, Role::output}) {
      Port& port = ports_[role];
      port.name = argument_names[args.wanted][role];
      port.plain = layout_of(args, role, true);
      port.chosen = description.query_md(dnnl::query::exec_arg_md, port.name);
      if (port.chosen == port.plain) continue;
      const bool leaves = role == args.wanted;
      port.reorder.emplace(
          dnnl::reorder::primitive_desc(engine(), leaves ? port.chosen : port.plain, engine(),
                                        leaves ? port.plain : port.chosen, own_scratch()));
    }
  }

  void run(const ConvolutionArgs& args) const {
    const auto plain = [&](Role role) {
      return dnnl::memory(ports_[role].plain, engine(), args.parts[role].raw_data());
    };
    std::vector<DnnlBuffer> buffers;
    DnnlPrimitive::Arguments arguments;
    for (const Role role : {Role::input, Role::weight, Role::output}) {
      const Port& port = ports_[role];
      arguments[port.name] = port.reorder ? buffers.emplace_back(port.chosen).memory : plain(role);
      if (port.reorder && role != args.wanted) {
        port.reorder->run({{DNNL_ARG_FROM, plain(role)}, {DNNL_ARG_TO, arguments[port.name]}});
      }
    }
    convolution_.run(arguments);
    if (const Port& port = ports_[args.wanted]; port.reorder) {
      port.reorder->run({{DNNL_ARG_FROM, arguments[port.name]}, {DNNL_ARG_TO, plain(args.wanted)}});
    }
  }

 private:
  /// How one part gets into or out of the convolution.
  struct Port {
    int name = 0;
    MemoryLayout plain, chosen;
    std::optional<DnnlPrimitive> reorder;  // Empty if the two layouts are the same.
  };

  DnnlPrimitive convolution_;
  std::array<Port, 3> ports_;
};

/// Caches the primitives, because choosing an implementation takes longer than a small convolution
/// does.
class ConvolutionCache {
 public:
  std::shared_ptr<const CompiledConvolution> find(const ConvolutionArgs& args) {
    constexpr size_t capacity = 1024;  // Only shapes that keep changing reach it.
    std::vector<int64_t> key{thread_budget(), args.wanted, args.groups,
                             size_of(args.parts[0].dtype())};
    for (const Tensor& part : args.parts) {
      for (const int64_t size : part.shape()) key.push_back(size);
    }
    for (const WindowAxis& along : args.window) {
      for (const int64_t value : {along.stride, along.padding, along.dilation})
        key.push_back(value);
    }

    const std::scoped_lock lock(mutex_);
    if (const auto found = compiled_.find(key); found != compiled_.end()) return found->second;
    if (compiled_.size() == capacity) compiled_.clear();
    auto compiled = std::make_shared<const CompiledConvolution>(args, describe_convolution(args));
    compiled_.emplace(std::move(key), compiled);
    return compiled;
  }

 private:
  std::mutex mutex_;
  std::map<std::vector<int64_t>, std::shared_ptr<const CompiledConvolution>> compiled_;
};

}  // namespace

void primitive_convolution(const ConvolutionArgs& args) try {
  static auto* const cache = new ConvolutionCache;
  cache->find(args)->run(args);
} catch (const dnnl::error& error) {
  throw Error("convolution: oneDNN failed on {} with the weight {}: {}",
              args.parts[Role::input].shape(), args.parts[Role::weight].shape(), error.what());
}

}  // namespace troupe::cpu
