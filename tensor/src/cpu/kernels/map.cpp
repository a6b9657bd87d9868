// The elementwise kernels: copy, map and random. The loops take only contiguous elements of their
// compute type; any other operand passes through a small buffer. So a formula is compiled once per
// compute type, and gives the same bits in every layout.

#include "cpu/backend.hpp"
#include "cpu/parallel.hpp"
#include "cpu/simd/map_loop.hpp"
#include "cpu/simd/simd.hpp"
#include "cpu/walk.hpp"

namespace troupe::cpu {
namespace {

constexpr int64_t block = 1024;  // Elements; a few such buffers stay in the first-level cache.

template <class T>
struct Scalar {
  template <class F, int Part, int... I>
  struct Loop {
    static constexpr bool exists = [] {
      if constexpr (std::is_integral_v<T>) {
        return Part == MapKernel::value && F::domain != formulas::Domain::real;
      } else {
        return !std::is_void_v<decltype(formulas::evaluate<F, Part, T>(T{I}...))>;
      }
    }();

    static void run(void* out, const void* const* inputs, int64_t count) {
      for (int64_t i = 0; i < count; ++i) {
        static_cast<T*>(out)[i] =
            formulas::evaluate<F, Part, T>(static_cast<const T*>(inputs[I])[i]...);
      }
    }
  };
};

MapLoop loop_for(MapKernel kernel) {
  static const auto reals = MapLoops::of<Scalar<double>::Loop>(formulas::All{});
  static const auto integers = MapLoops::of<Scalar<int64_t>::Loop>(formulas::All{});
  if (kernel.compute == DType::f32) return simd().map[kernel];
  return kernel.compute == DType::f64 ? reals[kernel] : integers[kernel];
}

std::byte* bytes_of(auto& buffer) { return reinterpret_cast<std::byte*>(buffer.data()); }

}  // namespace

void copy(const Tensor& out, const Operand& source) {
  const std::vector<Operand> operands{out, source};
  const Walk walk(out.shape(), operands);
  parallel_for(walk.size(), 1, [&](int64_t begin, int64_t end) {
    walk.each(begin, end, INT64_MAX,
              [](const Walk::Run& run) { convert(run.lines[0], run.lines[1], run.count); });
  });
}

void map(MapKernel kernel, const Tensor& out, const std::vector<Operand>& inputs) {
  std::vector<Operand> operands;
  operands.reserve(1 + inputs.size());
  operands.emplace_back(out);
  operands.insert(operands.end(), inputs.begin(), inputs.end());
  const Walk walk(out.shape(), operands);
  const MapLoop loop = loop_for(kernel);

  parallel_for(walk.size(), 1, [&](int64_t begin, int64_t end) {
    alignas(64) std::array<std::array<std::byte, block * sizeof(double)>, Walk::max_operands>
        buffers;
    walk.each(begin, end, block, [&](const Walk::Run& run) {
      std::array<void*, Walk::max_operands> data{};
      for (size_t i = 0; i < operands.size(); ++i) {
        const Line& line = run.lines[i];
        const bool direct = line.dtype == kernel.compute && line.stride == 1;
        data[i] = direct ? line.data : buffers[i].data();
        if (!direct && i > 0) convert({buffers[i].data(), kernel.compute}, line, run.count);
      }
      loop(data[0], &data[1], run.count);
      if (data[0] != run.lines[0].data) {
        convert(run.lines[0], {buffers[0].data(), kernel.compute}, run.count);
      }
    });
  });
}

void random(const Tensor& out, const RandomDraw& draw, Distribution distribution) {
  const std::vector<Operand> operands{out};
  const Walk walk(out.shape(), operands);
  const RandomSequence sequence(draw);
  const auto generate =
      distribution.kind == Distribution::Kind::normal ? simd().normal : simd().uniform;
  const auto scale = static_cast<float>(distribution.scale);
  const auto shift = static_cast<float>(distribution.shift);

  parallel_for(walk.size(), 4, [&](int64_t begin, int64_t end) {
    std::array<float, block> numbers;
    walk.each(begin, end, block, [&](const Walk::Run& run) {
      generate(numbers.data(), sequence, run.first, run.count);
      simd().rescale(numbers.data(), scale, shift, run.count);
      convert(run.lines[0], {bytes_of(numbers), DType::f32}, run.count);
    });
  });
}

}  // namespace troupe::cpu
