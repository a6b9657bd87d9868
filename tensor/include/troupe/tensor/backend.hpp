#pragma once

// Troupe's own: not part of the compatibility promise.
//
// What a device must provide. The operations check shapes and types before they call a back end.
// Every kernel is launched on the current stream and may finish later; it writes to tensors that
// the caller allocated, and gives the same bits for the same inputs.

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "troupe/tensor/communicator.hpp"
#include "troupe/tensor/device_queue.hpp"
#include "troupe/tensor/fused.hpp"
#include "troupe/tensor/random_draw.hpp"
#include "troupe/tensor/stream.hpp"
#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// Selects the value, or one gradient, of an elementwise formula from `formulas.inc`.
struct MapKernel {
  static constexpr int value = -1;

  int formula = 0;  ///< Its position in `formulas::All`.
  /// `value`, or the index of the operand whose gradient is wanted. For a gradient, input 0 is the
  /// result's gradient, and the operands follow.
  int part = value;
  DType compute = DType::f32;  ///< f32, f64 or i64. Inputs convert to it, and results from it.
};

enum class Reduction : uint8_t { sum, max, min, argmax, argmin };

struct Distribution {
  enum class Kind : uint8_t { uniform, normal };

  Kind kind = Kind::uniform;  ///< Uniform on [0, 1), or standard normal.
  double scale = 1;
  double shift = 0;
};

/// out = start + x weight, with the weight read as it is stored. Nothing is empty.
struct ProjectionArgs {
  Tensor out;  ///< [rows, n], contiguous, and f32 or of `x`'s type.
  Tensor x;    ///< [rows, k], in f32 or bf16, with contiguous rows or columns.
  /// [k, n], or [n, k] if `transposed`, with contiguous rows or columns. It is f32, f16, bf16 or
  /// quantized, and its values are converted to `x`'s type.
  Tensor weight;
  bool transposed = false;
  /// Optional: in `out`'s shape, with contiguous rows. It may be `out`. It is f32 on the CPU, and
  /// elsewhere of `out`'s type.
  Tensor start;
};

struct DeviceInfo {
  /// The same in all processes that use this device, and different for any other GPU anywhere.
  std::string uuid;
  int64_t free_bytes = 0;
  /// Only devices with the same one can share a `Communicator`.
  std::string link_domain;

  /// The domain of a device whose communicators may cross the network, in the clear.
  static constexpr auto any_host = "any host";
};

struct ExportedTensor {
  Tensor memory;  ///< Must be kept until the other process has read it.
  std::string handle;
};

/// Kernels that were captured, with the memory that they work in.
class Recording {
 public:
  Recording() = default;
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;
  /// Replays that are still queued run to their end.
  virtual ~Recording() = default;

  /// Launches all the kernels on the current stream. The caller keeps replays from overlapping.
  virtual void replay() = 0;
};

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual DeviceInfo info() = 0;

  /// Uninitialized memory, aligned to at least 64 bytes. Throws `OutOfMemory`.
  virtual std::shared_ptr<Storage> allocate(int64_t bytes) = 0;
  virtual MemoryStats memory_stats() = 0;
  virtual void release_cached_memory() = 0;
  virtual const StreamPtr& default_stream() = 0;
  /// Null for the CPU.
  virtual std::shared_ptr<DeviceQueue> new_queue() = 0;

  /// Converts `source`, a number or a tensor of `out`'s shape, into `out`. Either tensor may be in
  /// host memory, and `source` on another GPU, which makes this the transfer between devices too.
  /// The caller orders the other device's stream. A source in host memory is read when the kernel
  /// is issued; an `out` there is written by the time that a later marker is reached.
  virtual void copy(const Tensor& out, const Operand& source) = 0;

  /// Tensors among `inputs` have `out`'s shape. One of them may be `out` itself.
  virtual void map(MapKernel kernel, const Tensor& out, std::vector<Operand> inputs) = 0;

  /// [outer, n, inner] to [outer, inner], both contiguous, in f32, f64 or i64; positions are i64.
  /// NaN counts as the largest and the smallest value, and the first of equal values wins.
  virtual void reduce(Reduction reduction, const Tensor& out, const Tensor& in) = 0;

  /// Running sums along the middle of [outer, n, inner], from its end if `reverse`. Both tensors
  /// are contiguous, not empty, and f32, f64 or i64. Floating point adds up in f64.
  virtual void cumsum(const Tensor& out, const Tensor& in, bool reverse) = 0;

  /// Gives i64 [rows, k] the positions of the first k of each row of `values`, [rows, n], in the
  /// order of `sort_key.hpp`. Both are contiguous and not empty, and `values` is f32, f64 or i64.
  virtual void argsort(const Tensor& order, const Tensor& values, bool descending) = 0;

  /// Checks values without waiting for them. If any of `faults`, contiguous booleans, is true, the
  /// kernel fails with an `InputError`. `message` is a literal, with "{}" for that one's position.
  virtual void refuse_any(const Tensor& faults, const char* message) = 0;

  /// [..., m, n] = [..., m, k] x [..., k, n], added to `out` if `accumulate`; in f32, f64 or i64.
  /// Or `a` and `b` are bf16, and `out` is bf16 or f32: all adds up in f32, and is rounded once.
  /// The leading sizes are equal, and each matrix has contiguous rows or contiguous columns.
  virtual void matmul(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate) = 0;

  /// Optional. Returns false, having done nothing, if the caller must convert the weight and use
  /// `matmul`.
  virtual bool project(const ProjectionArgs& /*args*/) { return false; }

  /// From blocks [rows, n] to contiguous [rows, 32 n], which is f32 or, on a GPU, bf16.
  virtual void dequantize(const Tensor& out, const Tensor& blocks) = 0;

  /// out[i][j] = source[index[i][j]][j] for dim 0, and so on. `index` is i64, in `out`'s shape.
  virtual void gather(const Tensor& out, const Tensor& source, int dim, const Tensor& index) = 0;

  /// out[index[i][j]][j] += source[i][j] for dim 0, and so on, in row-major order of `index`.
  virtual void scatter_add(const Tensor& out, int dim, const Tensor& index,
                           const Tensor& source) = 0;

  /// Element i, in row-major order, depends only on `draw` and i; `philox.hpp` defines how.
  virtual void random(const Tensor& out, const RandomDraw& draw, Distribution distribution) = 0;

  /// The unscaled Fourier transform from `signal`, [rows, n], to `spectrum`, [rows, n / 2 + 1, 2].
  /// Both are contiguous from the start of their storage, not empty, and f32 or f64. If `inverse`,
  /// it writes the signal, n times too large, and may overwrite the spectrum, whose imaginary parts
  /// at the frequencies 0 and n / 2 are then zero.
  virtual void fft(const Tensor& signal, const Tensor& spectrum, bool inverse) = 0;

  /// Null if the device has no fused kernels for `dtype`; the operations then compose the kernels
  /// above.
  virtual FusedKernels* fused(DType dtype) = 0;
  virtual ImageKernels* image_kernels(DType /*dtype*/) { return nullptr; }
  virtual RecurrenceKernels* recurrence_kernels(DType /*dtype*/) { return nullptr; }
  virtual TransformerKernels* transformer_kernels(DType /*dtype*/) { return nullptr; }

  // -- Graphs ------------------------------------------------------------------------------------
  // During these calls the current stream comes from `new_stream`, and only the calling thread uses
  // it, for nothing but rehearsals and captures. `work` launches kernels on that stream. It must
  // not make markers, wait, synchronize, replay, or copy to the host or between GPUs. If `work`
  // throws, so does the call, and the stream and the back end stay usable.

  using Work = std::function<void()>;

  /// The warm-up for a capture: calls `work` without running any of its kernels, and makes the
  /// library handles, plans and workspaces that capturing the same work on the same stream will
  /// need. A new plan runs once, on scratch memory. The body of every branch and loop is called
  /// once.
  virtual void rehearse(const Work& work) = 0;

  /// Records the kernels that `work` launches, and runs none. A source in host memory is read now.
  ///
  /// What `work` allocates comes from a pool of the recording's own. A block that is freed during
  /// the capture may be handed out again in it, but nothing else gets the pool's memory until the
  /// recording and the block's tensors are gone. The recording keeps alive all other storage that
  /// its kernels use, and a replay counts as a use of all this memory on its stream.
  virtual std::unique_ptr<Recording> capture(const Work& work) = 0;

  /// Called within `work` or a body: records `then` and `otherwise`, of which a replay runs one.
  /// `condition` is one boolean on the device. A body may be empty.
  virtual void branch(const Tensor& condition, const Work& then, const Work& otherwise) = 0;
  /// Like `branch`, but a replay runs `body` while `condition` is true, reading it before every
  /// iteration.
  virtual void loop(const Tensor& condition, const Work& body) = 0;

  // -- Between devices. The CPU has none of it, and throws. --------------------------------------

  /// A unique id for a new group of ranks. One rank asks for the id, and tells the others.
  virtual std::string communicator_id() = 0;
  /// Returns at once; `Communicator::join` waits for the other ranks.
  virtual std::unique_ptr<Communicator> communicator(const std::string& id, int rank,
                                                     int ranks) = 0;

  /// Copies `x` for another process of this machine, and waits for that. The result is empty where
  /// the system cannot share device memory.
  virtual ExportedTensor export_tensor(const Tensor& x) = 0;
  /// Reads such a copy into contiguous `out`, and waits for that. Returns false if this device
  /// cannot reach it.
  virtual bool import_tensor(const Tensor& out, const std::string& handle) = 0;
};

/// Throws an `InputError` if this build or machine cannot compute on `device`.
Backend& backend(Device device);

}  // namespace troupe
