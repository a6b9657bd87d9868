#pragma once

// Troupe's own, and not part of the compatibility promise.
// The argument types of tensor operations, as values.

#include <concepts>

#include "troupe/actors/rpc/value.hpp"
#include "troupe/tensor/attention.hpp"
#include "troupe/tensor/reductions.hpp"
#include "troupe/tensor/sorting.hpp"
#include "troupe/tensor/spatial.hpp"
#include "troupe/tensor/spectral.hpp"

namespace troupe::rpc {

template <class T, class... Ts>
concept OneOf = (std::same_as<T, Ts> || ...);

template <class T>
concept OperationArgument = OneOf<T, Operand, Over, Extent, TensorOptions, AttentionOptions,
                                  ConvOptions, PoolOptions, StftOptions, Sorted>;

/// Each type accepts the values that C++ would convert to it: an `Operand` is a tensor or a number;
/// `Over` and `Extent` are an integer or a list; `TensorOptions` may be a `DType` or a `Device`. A
/// struct of options may be a `Dict` of some of its fields. `Sorted`, a result, is a `Dict` too.
template <class T>
struct ConvertArgument {
  static Value to(const T& argument);
  static T from(const Value& value);
};

template <OperationArgument T>
struct Convert<T> : ConvertArgument<T> {};

}  // namespace troupe::rpc
