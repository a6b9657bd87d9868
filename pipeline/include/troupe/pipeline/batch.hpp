#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <variant>
#include <vector>

#include "troupe/actors/wire.hpp"
#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// One element of a batch: a tensor, a number, a string or null. Asking for another kind than it
/// holds is a `TypeError`.
class Value {
 public:
  Value() = default;
  /// An undefined tensor is null.
  Value(Tensor tensor);
  Value(bool flag) : held_(flag) {}
  template <std::integral T>
  Value(T number) : held_(static_cast<int64_t>(number)) {}
  template <std::floating_point T>
  Value(T number) : held_(static_cast<double>(number)) {}
  Value(std::string text) : held_(std::move(text)) {}
  Value(const char* text) : held_(std::string(text)) {}

  /// A tensor that every microbatch gets whole.
  static Value whole(Tensor tensor);

  bool is_null() const { return held_.index() == 0; }
  bool is_tensor() const { return std::holds_alternative<Tensor>(held_); }
  bool is_flag() const { return std::holds_alternative<bool>(held_); }
  bool is_integer() const { return std::holds_alternative<int64_t>(held_); }
  bool is_number() const { return is_integer() || std::holds_alternative<double>(held_); }
  /// Whether the two are of one kind, and have the same bits.
  bool is_same(const Value& other) const;
  /// Whether `scatter` divides it.
  bool is_split() const { return is_tensor() && !whole_; }

  const Tensor& tensor() const;
  bool flag() const;
  int64_t integer() const;
  /// Also for an integer.
  double real() const;
  const std::string& text() const;

  TROUPE_FIELDS(held_, whole_)

 private:
  friend class Batch;

  template <class T>
  const T& as(std::string_view wanted) const;

  std::variant<std::monostate, Tensor, bool, int64_t, double, std::string> held_;
  bool whole_ = false;
};

/// What goes into or comes out of a layer: one tensor, which makes it atomic, or a list of values.
class Batch {
 public:
  Batch() = default;
  Batch(Tensor tensor) : Batch({Value(std::move(tensor))}) {}
  Batch(std::initializer_list<Value> values)
      : values_(values), atomic_(size() == 1 && values_[0].is_tensor()) {}
  /// Never atomic, whatever the length.
  Batch(std::vector<Value> values) : values_(std::move(values)) {}

  /// A batch that its maker has divided already, for samples that are not rows of one shape. It
  /// holds the values of each microbatch in turn, and `scatter` gives the microbatches back.
  static Batch dealt(const std::vector<Batch>& microbatches);

  bool is_dealt() const { return !parts_.empty(); }
  bool is_atomic() const { return atomic_; }
  /// The one tensor; a `TypeError` unless the batch is atomic.
  const Tensor& tensor() const;
  /// The tensors among the values; a `TypeError` if the batch is atomic.
  Tensors tensors() const;

  size_t size() const { return values_.size(); }
  Value& operator[](size_t index);
  const Value& operator[](size_t index) const;
  auto begin() { return values_.begin(); }
  auto end() { return values_.end(); }
  auto begin() const { return values_.begin(); }
  auto end() const { return values_.end(); }

  /// Replaces all the values, and keeps the atomicity.
  void assign(std::vector<Value> values);

  /// `f` of the tensor if the batch is atomic, and otherwise of the list of values.
  template <class F>
  Batch call(const F& f) const {
    return atomic_ ? Batch(f(tensor())) : Batch(f(values_));
  }

  /// The tensors among the values, atomic or not; and this batch with others in their places.
  Tensors unpack() const;
  Batch repack(std::span<const Tensor> tensors) const;

  TROUPE_FIELDS(values_, atomic_, parts_)

 private:
  friend std::vector<Batch> scatter(const Batch& batch, int count);

  /// One microbatch of a dealt batch.
  struct Part {
    int64_t values = 0;
    bool atomic = false;

    TROUPE_FIELDS(values, atomic)
  };

  std::vector<Value> values_;
  bool atomic_ = false;
  std::vector<Part> parts_;
};

/// Throws a `TypeError` unless `batch` has a tensor, and all its tensors are on `device`.
void check(Device device, const Batch& batch);

/// Divides the tensors' rows into `count` microbatches, or into one per row if they are fewer.
/// Sizes differ by at most one, the larger first. Everything else goes whole to each microbatch.
/// A dealt batch keeps its own microbatches, which may not be more than `count`.
std::vector<Batch> scatter(const Batch& batch, int count);

/// Joins the tensors' rows again. Anything else must be the same in all, or it is a `TypeError`.
Batch gather(const std::vector<Batch>& microbatches);

}  // namespace troupe
