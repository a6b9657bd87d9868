#pragma once

#include <functional>
#include <string>
#include <typeinfo>

#include "troupe/actors/wire.hpp"
#include "troupe/tensor/optim.hpp"

namespace troupe {

template <>
struct wire::Codec<optim::SGD> {
  static void write(Writer& out, const optim::SGD& rule);
  static void read(Reader& in, optim::SGD& rule);
};

template <>
struct wire::Codec<optim::AdamW> {
  static void write(Writer& out, const optim::AdamW& rule);
  static void read(Reader& in, optim::AdamW& rule);
};

template <>
struct wire::Codec<optim::Muon> {
  static void write(Writer& out, const optim::Muon& rule);
  static void read(Reader& in, optim::Muon& rule);
};

/// An optimizer's rule in a form that nodes can be sent: `optim::AdamW`, `optim::SGD`,
/// `optim::Muon`, or a rule of your own that has `TROUPE_FIELDS` and was given to
/// `register_optimizer`. A rule has a member `lr`.
struct OptimizerSpec {
  using Rule = std::function<void(const optim::Update&)>;

  OptimizerSpec() : OptimizerSpec(optim::AdamW{}) {}
  template <std::invocable<const optim::Update&> R>
  OptimizerSpec(const R& rule) : type(typeid(R).name()), settings(encode(rule)), lr(rule.lr) {}

  /// Throws an `InputError` if the rule is not registered, or if `Muon::check` does.
  Rule make() const;

  std::string type;
  Parcel settings;
  double lr = 0;

  TROUPE_FIELDS(type, settings.body, settings.tensors, lr)
};

namespace detail {

void add_optimizer(const std::type_info& type, OptimizerSpec::Rule (*make)(const Parcel&));

}  // namespace detail

/// Call it at the start of `main`. Throws an `Error` if `R` is registered already.
template <class R>
void register_optimizer() {
  detail::add_optimizer(
      typeid(R), [](const Parcel& settings) -> OptimizerSpec::Rule { return decode<R>(settings); });
}

}  // namespace troupe
