#pragma once

// What a device must provide. The operations check shapes and types before they call a back end.
// Every kernel is launched on the current stream and may finish later; it writes to tensors that
// the caller allocated, and gives the same bits for the same inputs and thread budget.

#include <cstdint>
#include <memory>
#include <vector>

#include "troupe/tensor/fused.hpp"
#include "troupe/tensor/random.hpp"
#include "troupe/tensor/stream.hpp"
#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// One part of one elementwise formula from `formulas.inc`.
struct MapKernel {
  static constexpr int value = -1;

  int formula = 0;   ///< Its position in `formulas::All`.
  int part = value;  ///< Or the operand whose gradient is wanted; the result's is then input 0.
  DType compute = DType::f32;  ///< f32, f64 or i64. Inputs convert to it, and results from it.
};

enum class Reduction : uint8_t { sum, max, min, argmax, argmin };

struct Distribution {
  enum class Kind : uint8_t { uniform, normal };

  Kind kind = Kind::uniform;  ///< Uniform on [0, 1), or standard normal.
  double scale = 1;
  double shift = 0;
};

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  /// Uninitialized memory, aligned to at least 64 bytes.
  virtual std::shared_ptr<Storage> allocate(int64_t bytes) = 0;
  virtual MemoryStats memory_stats() = 0;
  virtual void release_cached_memory() = 0;
  virtual const StreamPtr& default_stream() = 0;

  /// Converts `source`, a number or a tensor of `out`'s shape, into `out`. Either tensor may be in
  /// host memory, which makes this the transfer between devices too.
  virtual void copy(const Tensor& out, const Operand& source) = 0;

  /// Tensors among `inputs` have `out`'s shape. One of them may be `out` itself.
  virtual void map(MapKernel kernel, const Tensor& out, std::vector<Operand> inputs) = 0;

  /// [outer, n, inner] to [outer, inner], both contiguous, in f32, f64 or i64; positions are i64.
  /// NaN counts as the largest and the smallest value, and the first of equal values wins.
  virtual void reduce(Reduction reduction, const Tensor& out, const Tensor& in) = 0;

  /// [..., m, n] = [..., m, k] x [..., k, n], added to `out` if `accumulate`; in f32, f64 or i64.
  /// The leading sizes are equal, and each matrix has contiguous rows or contiguous columns.
  virtual void matmul(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate) = 0;

  /// out[i][j] = source[index[i][j]][j] for dim 0, and so on. `index` is i64, in `out`'s shape.
  virtual void gather(const Tensor& out, const Tensor& source, int dim, const Tensor& index) = 0;

  /// out[index[i][j]][j] += source[i][j] for dim 0, and so on, in row-major order of `index`.
  virtual void scatter_add(const Tensor& out, int dim, const Tensor& index,
                           const Tensor& source) = 0;

  /// Element i, in row-major order, depends only on `draw` and i; `philox.hpp` defines how.
  virtual void random(const Tensor& out, const RandomDraw& draw, Distribution distribution) = 0;

  /// Null where the device has none for `dtype`; the operations then compose the kernels above.
  virtual FusedKernels* fused(DType dtype) = 0;
};

/// Throws an `InputError` if this build or machine cannot compute on `device`.
Backend& backend(Device device);

}  // namespace troupe
