#pragma once

#include <cstdint>
#include <iosfwd>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "troupe/tensor/device.hpp"
#include "troupe/tensor/dtype.hpp"
#include "troupe/tensor/shape.hpp"
#include "troupe/tensor/storage.hpp"

namespace troupe {

namespace autograd {
struct History;
}

class Operand;
struct Pin;

/// The element type and device of a new tensor. Converts from either alone.
struct TensorOptions {
  DType dtype = DType::f32;
  Device device;

  TensorOptions() = default;
  TensorOptions(DType dtype, Device device = {}) : dtype(dtype), device(device) {}
  TensorOptions(Device device) : device(device) {}
};

/// A strided view of shared storage. A `Tensor` is a handle: its copies are the same tensor, and
/// `const` protects the handle, not the elements. Dimensions may be negative, counting from the
/// end. Operations on a default-constructed, undefined tensor throw.
///
/// Every operation, here and in the other headers, checks its arguments when it is called. It
/// throws a `ShapeError` for sizes or dimensions that do not fit, a `TypeError` for a wrong element
/// type or for tensors on different devices, and `OutOfMemory`. Its kernels then run on the calling
/// thread's current stream, maybe later. An error in a kernel is thrown to whoever waits for that
/// stream.
///
/// Any number of threads may compute from one tensor. Changing its elements, its `grad()` or its
/// settings, through any handle, must not overlap with another thread's use of the same.
class Tensor {
 public:
  Tensor() noexcept;
  /// Views `storage` from element `offset`. Throws if the view would reach outside it.
  Tensor(std::shared_ptr<Storage> storage, DType dtype, const Shape& shape, const Strides& strides,
         int64_t offset = 0);

  Tensor(const Tensor& other);
  Tensor(Tensor&& other) noexcept;
  Tensor& operator=(const Tensor& other);
  Tensor& operator=(Tensor&& other) noexcept;
  ~Tensor();

  bool defined() const;
  /// Whether both handles are the same tensor, rather than equal ones.
  bool is(const Tensor& other) const;

  DType dtype() const;
  Device device() const;
  TensorOptions options() const { return {dtype(), device()}; }
  const Shape& shape() const;
  const Strides& strides() const;
  int64_t offset() const;
  const std::shared_ptr<Storage>& storage() const;
  int rank() const { return shape().size(); }
  int64_t size(int dim) const { return shape()[wrap_dim("size", dim, rank())]; }
  int64_t stride(int dim) const { return strides()[wrap_dim("stride", dim, rank())]; }
  int64_t numel() const { return shape().product(); }
  int64_t bytes() const { return numel() * size_of(dtype()); }
  bool is_contiguous() const;

  // -- Elements ----------------------------------------------------------------------------------

  /// The first element's address, for kernels. It does not wait for queued work.
  std::byte* raw_data() const;
  /// `raw_data()` as a typed pointer. A `TypeError` unless `T` stores `dtype()`.
  template <class T>
  T* data() const {
    expect_dtype(dtype_of<T>);
    return reinterpret_cast<T*>(raw_data());
  }

  /// Waits for the current stream, and gives the elements in host memory, contiguous, as `dtype`.
  Tensor to_host(DType dtype) const;
  /// Waits for the current stream, and converts the elements to `T`, in row-major order.
  template <class T>
  std::vector<T> to_vector() const {
    const Tensor host = to_host(dtype_of<T>);
    return std::vector<T>(host.data<T>(), host.data<T>() + host.numel());
  }
  /// Like `to_vector`, for a tensor of one element.
  template <class T = double>
  T item() const {
    expect_one_element();
    return *to_host(dtype_of<T>).template data<T>();
  }

  // -- Views: they share memory with this tensor, and pass gradients back to it ------------------

  /// One size may be -1. Throws where the strides allow no such view.
  Tensor view(const Shape& shape) const;
  /// A view where possible, and otherwise a copy.
  Tensor reshape(const Shape& shape) const;
  Tensor flatten(int first = 0, int last = -1) const;
  Tensor unsqueeze(int dim) const;
  /// Drops `dim` if its size is 1.
  Tensor squeeze(int dim) const;
  Tensor permute(const Dims& order) const;
  Tensor transpose(int a = -2, int b = -1) const;
  /// Broadcasts without copying. A size of -1 keeps the present one.
  Tensor expand(const Shape& shape) const;
  /// Python's `start:stop:step` along `dim`, with a positive step.
  Tensor slice(int dim, int64_t start, int64_t stop = INT64_MAX, int64_t step = 1) const;
  /// `length` entries along `dim`. Unlike `slice`, it throws if they are not all there.
  Tensor narrow(int dim, int64_t start, int64_t length) const;
  /// Entry `index` along `dim`, without that dimension.
  Tensor select(int dim, int64_t index) const;
  Tensor operator[](int64_t index) const { return select(0, index); }

  // -- Copies ------------------------------------------------------------------------------------

  /// Always new, contiguous memory.
  Tensor clone() const;
  /// These give this same tensor if nothing needs to change.
  Tensor contiguous() const { return is_contiguous() ? *this : clone(); }
  Tensor to(DType dtype) const { return to({dtype, device()}); }
  Tensor to(Device device) const { return to({dtype(), device}); }
  Tensor to(TensorOptions options) const;

  // -- In place ----------------------------------------------------------------------------------
  // Autograd does not record these, so they throw on tensors that require a gradient, unless a
  // `NoGrad` scope is open. The source broadcasts, and may overlap this tensor.

  const Tensor& copy_(const Operand& source) const;
  const Tensor& operator+=(const Operand& other) const;
  const Tensor& operator-=(const Operand& other) const;
  const Tensor& operator*=(const Operand& other) const;
  const Tensor& operator/=(const Operand& other) const;
  /// Makes this tensor, through all its handles, view `other`'s memory from now on.
  void set_data(const Tensor& other) const;

  // -- Autograd ----------------------------------------------------------------------------------

  bool requires_grad() const;
  /// Only for a floating-point tensor that no recorded operation made: a leaf.
  Tensor requires_grad_(bool required = true) const;
  /// A leaf's summed gradient; undefined until a backward pass reaches it. Later passes add to it
  /// in place, until `set_grad` replaces it.
  Tensor grad() const;
  void set_grad(Tensor grad) const;
  /// The same memory, without history.
  Tensor detach() const;
  /// Adds to each leaf's `grad()`. Without `gradient`, this tensor must have one element. It
  /// frees what the graph saved, so a second pass throws unless the first has `retain_graph`.
  void backward(const Tensor& gradient = {}, bool retain_graph = false) const;
  // The remaining members are Troupe's own.

  autograd::History& history() const;
  /// For `nn::tie`: from now on this tensor, through all its handles, stands for `leader`.
  void follow(const Tensor& leader) const;
  bool is_follower() const;
  /// Whether nothing else holds this tensor, or a view of its memory.
  bool is_only_handle() const;
  /// The tensor that this one follows, or else itself.
  Tensor leader() const;

 private:
  friend class Snapshots;
  struct Impl;

  inline Impl& impl() const;
  const std::shared_ptr<Impl>& shared_impl() const;
  void note_read() const;
  void take_pin(const std::shared_ptr<const Pin>& inherited);
  void expect_dtype(DType expected) const;
  void expect_one_element() const;

  std::shared_ptr<Impl> impl_;
  // A token that graphs watch. It is dropped when this handle is assigned another tensor.
  mutable std::shared_ptr<void> identity_;
  std::shared_ptr<const Pin> pin_;  // Only within a `SnapshotScope`.
};

using Tensors = std::vector<Tensor>;

/// Type, shape and the first elements, as "f32(2, 2) [1, 2, 3, 4]".
std::string to_string(const Tensor& tensor);
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

/// A tensor or a plain number. As in PyTorch, a number widens a result only from booleans to
/// integers or from either to floating point: a bf16 tensor times 0.5 is bf16.
class Operand {
 public:
  Operand(Tensor tensor) : tensor_(std::move(tensor)), dtype_(tensor_.dtype()) {}
  Operand(bool value) : dtype_(DType::boolean), integer_(value ? 1 : 0) {}
  template <std::integral T>
  Operand(T value) : dtype_(DType::i64), integer_(static_cast<int64_t>(value)) {}
  template <std::floating_point T>
  Operand(T value) : dtype_(DType::f64), real_(static_cast<double>(value)) {}

  bool is_tensor() const { return tensor_.defined(); }
  /// Undefined for a number.
  const Tensor& tensor() const { return tensor_; }
  /// For a number: boolean, i64 or f64.
  DType dtype() const { return dtype_; }
  /// The address of the tensor's first element, or of the number itself, stored as `dtype()`.
  const std::byte* raw_data() const;

 private:
  Tensor tensor_;
  DType dtype_;
  int64_t integer_ = 0;
  double real_ = 0;
};

}  // namespace troupe

template <>
struct fmt::formatter<troupe::Tensor> : troupe::FormatAsString {};
