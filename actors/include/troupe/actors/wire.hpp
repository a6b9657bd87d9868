#pragma once

// How values are written for another process. Numbers travel as their bits, so NaN, infinities and
// denormals arrive unchanged. Tensors are only listed here; a transport moves their bytes.
//
// Users need `TROUPE_FIELDS`, or a `Codec` that calls its `Writer` and `Reader`. Attachments,
// `TensorMode` and the bytes that the codecs here write are Troupe's own, and may change.

#include <any>
#include <array>
#include <bit>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <variant>
#include <vector>

#include "troupe/tensor/tensor.hpp"

/// Inside a struct, makes it sendable: `struct Point { float x, y; TROUPE_FIELDS(x, y) };`
#define TROUPE_FIELDS(...)                        \
  auto fields() { return std::tie(__VA_ARGS__); } \
  auto fields() const { return std::tie(__VA_ARGS__); }

namespace troupe {

/// An encoded value.
struct Parcel {
  std::string body;
  Tensors tensors;
  /// Things that have a meaning only in this process, such as remote references. RPC translates
  /// them; no other message may hold any.
  std::vector<std::any> attachments;
};

namespace wire {

static_assert(std::endian::native == std::endian::little);

/// Specialize this, with `write` and `read`, for a type that cannot use `TROUPE_FIELDS`.
template <class T>
struct Codec;

template <class T>
concept Encodable = requires { sizeof(Codec<T>); };

// The limits of one message. `NodeOptions` has the one for its tensors' bytes.
inline constexpr int64_t max_body_bytes = 64 << 20;
inline constexpr int64_t max_tensors = 1 << 16;
/// How many lists and maps may lie inside each other.
inline constexpr int max_nesting = 64;

/// Counts one such level for as long as it lasts, and throws an `Error` past the limit.
class [[nodiscard]] Nested {
 public:
  explicit Nested(int& depth);
  Nested(const Nested&) = delete;
  Nested& operator=(const Nested&) = delete;
  ~Nested() { --*depth_; }

 private:
  int* depth_;
};

enum class TensorMode : uint8_t {
  staged,  ///< Contiguous in host memory and without history, ready for a transport.
  live,    ///< The very tensors that were given, for whoever must still record or move them.
};

/// `out(a, b)` appends values. One thread at a time may use it, and likewise a `Reader`.
class Writer {
 public:
  explicit Writer(TensorMode mode = TensorMode::staged) : mode_(mode) {}
  template <class... Ts>
  void operator()(const Ts&... values) {
    (Codec<Ts>::write(*this, values), ...);
  }

  void bytes(std::string_view bytes) { parcel_.body += bytes; }
  void tensor(const Tensor& tensor) { parcel_.tensors.push_back(tensor); }
  void attach(std::any attachment) { parcel_.attachments.push_back(std::move(attachment)); }
  TensorMode mode() const { return mode_; }
  Nested nest() { return Nested(depth_); }
  Parcel finish() && { return std::move(parcel_); }

 private:
  Parcel parcel_;
  TensorMode mode_;
  int depth_ = 0;
};

/// `in(a, b)` takes values in the order in which they were written. Throws an `Error` where the
/// parcel, which must outlive it, does not hold what is asked of it.
class Reader {
 public:
  explicit Reader(const Parcel& parcel)
      : body_(parcel.body), tensors_(parcel.tensors), attachments_(parcel.attachments) {}

  template <class... Ts>
  void operator()(Ts&... values) {
    (Codec<Ts>::read(*this, values), ...);
  }

  template <class T>
  T next() {
    T value{};
    (*this)(value);
    return value;
  }

  std::string_view bytes(uint64_t count);
  Tensor tensor();
  const std::any& attachment();
  Nested nest() { return Nested(depth_); }
  /// A number that must be below `bound`.
  uint64_t index(uint64_t bound);
  /// The length of a list. Each entry takes a byte at least, so a false one allocates nothing.
  uint64_t length() { return index(body_.size()); }
  void finish() const;

 private:
  std::string_view body_;
  std::span<const Tensor> tensors_;
  std::span<const std::any> attachments_;
  int depth_ = 0;
};

template <class T>
  requires std::is_arithmetic_v<T> || std::is_enum_v<T>
struct Codec<T> {
  static void write(Writer& out, T value) {
    out.bytes({reinterpret_cast<const char*>(&value), sizeof value});
  }
  static void read(Reader& in, T& value) {
    if constexpr (std::is_same_v<T, bool>) {
      value = in.bytes(1)[0] != 0;
    } else {
      in.bytes(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    }
  }
};

template <class T>
  requires requires(T value) { value.fields(); }
struct Codec<T> {
  static void write(Writer& out, const T& value) { std::apply(out, value.fields()); }
  static void read(Reader& in, T& value) { std::apply(in, value.fields()); }
};

template <>
struct Codec<std::monostate> {
  static void write(Writer& /*out*/, std::monostate /*value*/) {}
  static void read(Reader& /*in*/, std::monostate& /*value*/) {}
};

template <>
struct Codec<std::string> {
  static void write(Writer& out, const std::string& text);
  static void read(Reader& in, std::string& text);
};

template <>
struct Codec<Dims> {
  static void write(Writer& out, const Dims& dims);
  static void read(Reader& in, Dims& dims);
};

template <>
struct Codec<Device> {
  static void write(Writer& out, Device device) { out(device.kind, device.index); }
  static void read(Reader& in, Device& device) { in(device.kind, device.index); }
};

/// The tensor may be undefined. Staging leaves its history behind, but not whether it requires a
/// gradient.
template <>
struct Codec<Tensor> {
  static void write(Writer& out, const Tensor& tensor);
  static void read(Reader& in, Tensor& tensor);
};

template <Encodable T>
struct Codec<std::vector<T>> {
  static void write(Writer& out, const std::vector<T>& values) {
    const Nested level = out.nest();
    out(uint64_t{values.size()});
    for (const T& value : values) out(value);
  }
  static void read(Reader& in, std::vector<T>& values) {
    const Nested level = in.nest();
    values.clear();
    for (uint64_t left = in.length(); left > 0; --left) values.push_back(in.next<T>());
  }
};

template <Encodable K, Encodable V>
struct Codec<std::map<K, V>> {
  static void write(Writer& out, const std::map<K, V>& entries) {
    const Nested level = out.nest();
    out(uint64_t{entries.size()});
    for (const auto& [key, value] : entries) out(key, value);
  }
  static void read(Reader& in, std::map<K, V>& entries) {
    const Nested level = in.nest();
    entries.clear();
    for (uint64_t left = in.length(); left > 0; --left) in(entries[in.next<K>()]);
  }
};

/// A pair, a tuple or an array.
template <class T>
concept TupleLike = requires { sizeof(std::tuple_size<T>); };

template <TupleLike T>
struct Codec<T> {
  static void write(Writer& out, const T& values) { std::apply(out, values); }
  static void read(Reader& in, T& values) { std::apply(in, values); }
};

template <Encodable T>
struct Codec<std::optional<T>> {
  static void write(Writer& out, const std::optional<T>& value) {
    out(value.has_value());
    if (value) out(*value);
  }
  static void read(Reader& in, std::optional<T>& value) {
    value.reset();
    if (in.next<bool>()) in(value.emplace());
  }
};

template <class... Ts>
struct Codec<std::variant<Ts...>> {
  static void write(Writer& out, const std::variant<Ts...>& value) {
    out(uint64_t{value.index()});
    std::visit(out, value);
  }
  static void read(Reader& in, std::variant<Ts...>& value) {
    uint64_t skip = in.index(sizeof...(Ts));
    ((skip-- == 0 ? in(value.template emplace<Ts>()) : void()), ...);
  }
};

}  // namespace wire

template <class T>
Parcel encode(const T& value, wire::TensorMode mode = wire::TensorMode::staged) {
  wire::Writer out(mode);
  out(value);
  return std::move(out).finish();
}

/// `T` must have a default constructor. Throws an `Error` if the parcel holds too little or too
/// much.
template <class T>
T decode(const Parcel& parcel) {
  wire::Reader in(parcel);
  T value = in.next<T>();
  in.finish();
  return value;
}

}  // namespace troupe
