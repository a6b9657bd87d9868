#include "troupe/actors/rpc/operands.hpp"

#include <cstring>

namespace troupe::rpc {
namespace {

// Structured bindings, so that a new option does not compile until it is sent too.

void each_option(AttentionOptions& options, const auto& visit) {
  auto& [causal, dropout, scale, mask, lengths, window] = options;
  visit("causal", causal);
  visit("dropout", dropout);
  visit("scale", scale);
  visit("mask", mask);
  visit("lengths", lengths);
  visit("window", window);
}

void each_option(ConvOptions& options, const auto& visit) {
  auto& [stride, padding, output_padding, dilation, groups] = options;
  visit("stride", stride);
  visit("padding", padding);
  visit("output_padding", output_padding);
  visit("dilation", dilation);
  visit("groups", groups);
}

void each_option(PoolOptions& options, const auto& visit) {
  auto& [stride, padding] = options;
  visit("stride", stride);
  visit("padding", padding);
}

void each_option(StftOptions& options, const auto& visit) {
  auto& [hop, window, centred] = options;
  visit("hop", hop);
  visit("window", window);
  visit("centred", centred);
}

void each_option(TensorOptions& options, const auto& visit) {
  auto& [dtype, device] = options;
  visit("dtype", dtype);
  visit("device", device);
}

void each_option(Sorted& sorted, const auto& visit) {
  auto& [values, indices] = sorted;
  visit("values", values);
  visit("indices", indices);
}

Value value_of(const Operand& operand) {
  if (operand.is_tensor()) return operand.tensor();
  const auto number = [&]<class T>(T bits) -> Value {
    std::memcpy(&bits, operand.raw_data(), sizeof bits);
    return bits;
  };
  if (operand.dtype() == DType::boolean) return number(false);
  return operand.dtype() == DType::i64 ? number(int64_t{}) : number(0.0);
}

Operand operand_of(const Value& value) {
  if (const auto* tensor = value.get_if<Tensor>()) return *tensor;
  if (const auto* truth = value.get_if<bool>()) return *truth;
  if (const auto* integer = value.get_if<int64_t>()) return *integer;
  if (const auto* single = value.get_if<float>()) return *single;
  return value.get<double>("a tensor or a number");
}

template <class T>
T options_of(const Value& value) {
  T options;
  Dict given = value.get<Dict>("a dictionary of options");
  each_option(options, [&]<class Field>(const char* name, Field& field) {
    if (const auto entry = given.extract(name)) field = entry.mapped().as<Field>();
  });
  if (!given.empty()) throw TypeError("there is no option '{}'", given.begin()->first);
  return options;
}

}  // namespace

template <class T>
Value ConvertArgument<T>::to(const T& argument) {
  if constexpr (std::is_same_v<T, Operand>) {
    return value_of(argument);
  } else if constexpr (OneOf<T, Over, Extent>) {
    const auto& [dims] = argument;
    return dims;
  } else {
    Dict fields;
    T options = argument;
    each_option(options, [&](const char* name, const auto& field) { fields[name] = field; });
    return fields;
  }
}

template <class T>
T ConvertArgument<T>::from(const Value& value) {
  if constexpr (std::is_same_v<T, Operand>) {
    return operand_of(value);
  } else if constexpr (OneOf<T, Over, Extent>) {
    return T(value.get_if<int64_t>() != nullptr ? Dims{value.as<int64_t>()} : value.as<Dims>());
  } else {
    if constexpr (std::is_same_v<T, TensorOptions>) {
      if (const auto* object = value.get_if<Value::Object>()) {
        return object->type == typeid(Device).name() ? T(value.as<Device>()) : T(value.as<DType>());
      }
    }
    return options_of<T>(value);
  }
}

template struct ConvertArgument<Operand>;
template struct ConvertArgument<Over>;
template struct ConvertArgument<Extent>;
template struct ConvertArgument<TensorOptions>;
template struct ConvertArgument<AttentionOptions>;
template struct ConvertArgument<ConvOptions>;
template struct ConvertArgument<PoolOptions>;
template struct ConvertArgument<StftOptions>;
template struct ConvertArgument<Sorted>;

}  // namespace troupe::rpc
