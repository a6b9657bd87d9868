#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "troupe/tensor/tensor.hpp"

namespace troupe::cpu {

/// Evenly spaced elements in memory.
struct Line {
  std::byte* data = nullptr;
  DType dtype = DType::f32;
  int64_t stride = 1;

  template <class T>
  T& at(int64_t i) const {
    return reinterpret_cast<T*>(data)[i * stride];
  }
};

/// Converts `count` elements. Floating point that is out of an integer's range saturates at i64.
void convert(Line to, Line from, int64_t count);

/// Walks several operands of one shape together, in row-major order, a run of elements at a time.
/// Dimensions that are evenly spaced in every operand merge, so that runs are as long as can be.
class Walk {
 public:
  static constexpr int max_operands = 5;

  struct Run {
    std::array<Line, max_operands> lines;
    int64_t first = 0;  ///< The row-major position of its first element.
    int64_t count = 0;
  };

  /// A number stands for a tensor that is filled with it. The operands must outlive the walk.
  Walk(const Shape& shape, const std::vector<Operand>& operands);

  int64_t size() const { return shape_.product(); }

  /// Visits the elements at positions [begin, end), in runs of at most `longest`.
  void each(int64_t begin, int64_t end, int64_t longest,
            const std::function<void(const Run&)>& visit) const;

 private:
  struct Track {
    std::byte* data;
    DType dtype;
    Strides strides;
  };

  Shape shape_;
  std::vector<Track> tracks_;
};

}  // namespace troupe::cpu
