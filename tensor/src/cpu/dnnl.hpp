#pragma once

// What the kernels that use oneDNN's primitives share.

#include <tuple>
#include <unordered_map>

#include <oneapi/dnnl/dnnl.hpp>

#include "troupe/tensor/creation.hpp"

namespace troupe::cpu {

using MemoryLayout = dnnl::memory::desc;

/// Never destroyed, since a stream's thread may outlive `main`.
inline const dnnl::engine& engine() {
  static const auto* const instance = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *instance;
}

/// `x` is f32 or bf16.
inline dnnl::memory::data_type dnnl_type(const Tensor& x) {
  return x.dtype() == DType::bf16 ? dnnl::memory::data_type::bf16 : dnnl::memory::data_type::f32;
}

/// A primitive that is handed its scratch memory can run on several threads at once.
inline dnnl::primitive_attr own_scratch() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

/// `problem` is a tuple of what oneDNN wants to know about `Pass`.
template <class Pass>
typename Pass::primitive_desc describe_pass(const dnnl::primitive_attr& attributes,
                                            const auto& problem, const auto&... hint) {
  return std::apply(
      [&](const auto&... given) {
#if DNNL_VERSION_MAJOR >= 3
        return typename Pass::primitive_desc(engine(), given..., hint..., attributes);
#else
        return typename Pass::primitive_desc(typename Pass::desc(given...), attributes, engine(),
                                             hint...);
#endif
      },
      problem);
}

/// Uninitialized, and from the pool, so that a steady step has no page faults.
struct DnnlBuffer {
  explicit DnnlBuffer(const MemoryLayout& layout)
      : bytes(empty({static_cast<int64_t>(layout.get_size())}, DType::u8)),
        memory(layout, engine(), bytes.raw_data()) {}

  Tensor bytes;
  dnnl::memory memory;
};

class DnnlPrimitive {
 public:
  using Arguments = std::unordered_map<int, dnnl::memory>;

  explicit DnnlPrimitive(const dnnl::primitive_desc_base& description)
      : primitive_(description.get()), scratch_(description.scratchpad_desc()) {}

  void run(Arguments arguments) const {
    const DnnlBuffer scratch(scratch_);
    arguments[DNNL_ARG_SCRATCHPAD] = scratch.memory;
    dnnl::stream stream(engine());
    primitive_.execute(stream, arguments);
    stream.wait();
  }

 private:
  dnnl::primitive primitive_;
  MemoryLayout scratch_;
};

}  // namespace troupe::cpu
