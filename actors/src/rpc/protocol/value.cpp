#include "troupe/actors/rpc/value.hpp"

#include <algorithm>
#include <cstdlib>

#include <cxxabi.h>

#include "troupe/actors/rpc/box.hpp"

namespace troupe {
namespace rpc {
namespace {

constexpr auto packed_type = "list of numbers";

template <class T>
std::string describe(const T& held) {
  if constexpr (std::is_arithmetic_v<T>) {
    return std::is_integral_v<T> ? fmt::to_string(held) : fmt::format("the real number {}", held);
  } else if constexpr (std::is_same_v<T, Tensor>) {
    return fmt::format("a tensor {}{}", held.dtype(), held.shape());
  } else if constexpr (std::is_same_v<T, Value::Object>) {
    return "a " + detail::type_name(held.type);
  } else if constexpr (std::is_same_v<T, List>) {
    return fmt::format("a list of {}", held.size());
  } else if constexpr (std::is_same_v<T, Dict>) {
    return "a dictionary";
  } else if constexpr (std::is_same_v<T, std::string>) {
    return "a string";
  } else {
    return std::is_same_v<T, Value::Reference> ? "a remote reference" : "nothing";
  }
}

}  // namespace

Value Value::holding(Variant variant) {
  Value value;
  value.variant_ = std::move(variant);
  return value;
}

void Value::refuse(std::string_view wanted) const {
  throw TypeError("expected {}, but got {}", wanted,
                  std::visit([](const auto& held) { return describe(held); }, variant_));
}

std::string detail::type_name(const std::string& mangled) {
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(mangled.c_str(), nullptr, nullptr, nullptr), std::free);
  return name ? name.get() : mangled;
}

Value detail::pack(const Numbers& numbers) {
  return Value::holding(Value::Object{packed_type, encode(numbers)});
}

void detail::each_entry(const Value& list, const std::function<void(const Value&)>& visit) {
  const auto visit_all = [&](const auto& entries) {
    std::ranges::for_each(entries, std::cref(visit));
  };
  if (const auto* object = list.get_if<Value::Object>();
      object != nullptr && object->type == packed_type) {
    std::visit(visit_all, decode<Numbers>(object->parcel));
  } else {
    visit_all(list.get<List>("a list"));
  }
}

Value Convert<Dims>::to(const Dims& dims) { return std::vector(dims.begin(), dims.end()); }
Dims Convert<Dims>::from(const Value& value) { return Dims(value.as<std::vector<int64_t>>()); }

Value Box::value() const {
  if (kind_ == nullptr) return {};
  if (kind_->to_value == nullptr) {
    throw TypeError("a {} cannot be sent; give it TROUPE_FIELDS, or keep it behind a reference",
                    detail::type_name(kind_->type->name()));
  }
  return kind_->to_value(object_.get());
}

void Box::refuse(const std::type_info& wanted) const {
  throw TypeError("expected a {}, but got {}", detail::type_name(wanted.name()),
                  kind_ == nullptr ? "nothing" : "a " + detail::type_name(kind_->type->name()));
}

}  // namespace rpc

namespace wire {

void Codec<LazyTensor>::write(Writer& out, const LazyTensor& weight) { out(weight.read()); }

void Codec<LazyTensor>::read(Reader& in, LazyTensor& weight) {
  const auto tensor = in.next<Tensor>();
  if (!tensor.defined()) throw Error("the message has a weight without a tensor");
  weight = LazyTensor::of(tensor);
}

void Codec<rpc::Value>::write(Writer& out, const rpc::Value& value) { out(value.variant()); }

void Codec<rpc::Value>::read(Reader& in, rpc::Value& value) {
  value = rpc::Value::holding(in.next<rpc::Value::Variant>());
}

void Codec<rpc::Value::Object>::write(Writer& out, const rpc::Value::Object& object) {
  const Parcel& parcel = object.parcel;
  out(object.type, parcel.body, parcel.tensors, uint64_t{parcel.attachments.size()});
  for (const std::any& attachment : parcel.attachments) out.attach(attachment);
}

void Codec<rpc::Value::Object>::read(Reader& in, rpc::Value::Object& object) {
  Parcel& parcel = object.parcel;
  in(object.type, parcel.body, parcel.tensors);
  for (auto left = in.next<uint64_t>(); left > 0; --left) {
    parcel.attachments.push_back(in.attachment());
  }
}

void Codec<rpc::Value::Reference>::write(Writer& out, const rpc::Value::Reference& reference) {
  out(reference != nullptr);
  if (reference) out.attach(reference);
}

void Codec<rpc::Value::Reference>::read(Reader& in, rpc::Value::Reference& reference) {
  reference = in.next<bool>() ? std::any_cast<rpc::Value::Reference>(in.attachment()) : nullptr;
}

}  // namespace wire
}  // namespace troupe
