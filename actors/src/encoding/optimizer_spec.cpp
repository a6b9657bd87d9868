#include "troupe/actors/optimizer_spec.hpp"

#include "troupe/actors/registry.hpp"

namespace troupe {
namespace {

Registry<OptimizerSpec::Rule (*)(const Parcel&)>& users_rules() {
  static Registry<OptimizerSpec::Rule (*)(const Parcel&)> registry("optimizer");
  return registry;
}

/// Structured bindings, so that a new setting does not compile until it is sent too.
template <class R>
void each_setting(auto& visit, R& rule) {
  if constexpr (std::is_same_v<std::remove_const_t<R>, optim::SGD>) {
    auto& [lr, momentum, weight_decay, nesterov] = rule;
    visit(lr, momentum, weight_decay, nesterov);
  } else if constexpr (std::is_same_v<std::remove_const_t<R>, optim::Muon>) {
    auto& [lr, weight_decay, momentum, nesterov, coefficients, eps, ns_steps, adjust_lr, adamw] =
        rule;
    auto& [a, b, c] = coefficients;
    visit(lr, weight_decay, momentum, nesterov, a, b, c, eps, ns_steps, adjust_lr, adamw);
  } else {
    auto& [lr, beta1, beta2, eps, weight_decay, decay_from_rank] = rule;
    visit(lr, beta1, beta2, eps, weight_decay, decay_from_rank);
  }
}

}  // namespace

void wire::Codec<optim::SGD>::write(Writer& out, const optim::SGD& rule) {
  each_setting(out, rule);
}
void wire::Codec<optim::SGD>::read(Reader& in, optim::SGD& rule) { each_setting(in, rule); }
void wire::Codec<optim::AdamW>::write(Writer& out, const optim::AdamW& rule) {
  each_setting(out, rule);
}
void wire::Codec<optim::AdamW>::read(Reader& in, optim::AdamW& rule) { each_setting(in, rule); }
void wire::Codec<optim::Muon>::write(Writer& out, const optim::Muon& rule) {
  each_setting(out, rule);
}
void wire::Codec<optim::Muon>::read(Reader& in, optim::Muon& rule) { each_setting(in, rule); }

void detail::add_optimizer(const std::type_info& type, OptimizerSpec::Rule (*make)(const Parcel&)) {
  users_rules().add(type.name(), make);
}

OptimizerSpec::Rule OptimizerSpec::make() const {
  if (type == typeid(optim::AdamW).name()) return decode<optim::AdamW>(settings);
  if (type == typeid(optim::SGD).name()) return decode<optim::SGD>(settings);
  if (type == typeid(optim::Muon).name()) {
    const auto muon = decode<optim::Muon>(settings);
    muon.check();
    return muon;
  }
  try {
    return users_rules().find(type)(settings);
  } catch (const InputError&) {
    throw InputError("the optimizer {} is not registered; call register_optimizer in main", type);
  }
}

}  // namespace troupe
