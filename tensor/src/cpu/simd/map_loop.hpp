#pragma once

#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/formulas.hpp"

namespace troupe::cpu {

/// Applies one part of one formula to `count` contiguous elements of its compute type.
using MapLoop = void (*)(void* out, const void* const* inputs, int64_t count);

/// The loops of every formula, for one number type.
class MapLoops {
 public:
  /// `Loop<F, Part, I...>::run` is a loop whose inputs are numbered I, if `Loop<...>::exists`.
  template <template <class, int, int...> class Loop, class... Fs>
  static MapLoops of(formulas::List<Fs...> /*all*/) {
    MapLoops loops;
    loops.parts_ = {{part<Loop, Fs, MapKernel::value>(), part<Loop, Fs, 0>(), part<Loop, Fs, 1>(),
                     part<Loop, Fs, 2>()}...};
    return loops;
  }

  MapLoop operator[](MapKernel kernel) const { return parts_[kernel.formula][kernel.part + 1]; }

 private:
  template <template <class, int, int...> class Loop, class F, int Part>
  static constexpr MapLoop part() {
    constexpr int inputs = Part == MapKernel::value ? F::arity : F::arity + 1;
    return []<int... I>(std::integer_sequence<int, I...>) -> MapLoop {
      if constexpr (Loop<F, Part, I...>::exists) return Loop<F, Part, I...>::run;
      return nullptr;
    }(std::make_integer_sequence<int, inputs>{});
  }

  std::vector<std::array<MapLoop, 4>> parts_;
};

}  // namespace troupe::cpu
