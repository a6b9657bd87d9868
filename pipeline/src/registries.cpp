// The models, losses and optimizers that nodes know by name.

#include "host.hpp"
#include "troupe/actors/registry.hpp"
#include "troupe/pipeline/loss.hpp"
#include "troupe/pipeline/model.hpp"
#include "troupe/pipeline/optimizer.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe {
namespace {

struct ModelMaker {
  std::string settings_type;
  std::function<Model(const Parcel&)> make;
};

template <class R>
OptimizerSpec::Rule decode_rule(const Parcel& settings) {
  return decode<R>(settings);
}

/// Structured bindings, so that a new setting does not compile until it is sent too.
template <class R>
void each_setting(auto& visit, R& rule) {
  if constexpr (std::is_same_v<std::remove_const_t<R>, optim::SGD>) {
    auto& [lr, momentum, weight_decay, nesterov] = rule;
    visit(lr, momentum, weight_decay, nesterov);
  } else {
    auto& [lr, beta1, beta2, eps, weight_decay, decay_from_rank] = rule;
    visit(lr, beta1, beta2, eps, weight_decay, decay_from_rank);
  }
}

/// A loss that counts every element.
LossFunction elementwise(Tensor (*loss)(const Tensor&, const Tensor&, Reduce)) {
  return [loss](const Batch& output, const Batch& target) {
    return Loss{loss(output.tensor(), target.tensor(), Reduce::sum), target.tensor().numel()};
  };
}

struct Registries {
  Registry<ModelMaker> models{"model"};
  Registry<LossFunction> losses{"loss"};
  Registry<OptimizerSpec::Rule (*)(const Parcel&)> optimizers{"optimizer"};

  // Registering anything is what makes a program's nodes able to host stages.
  Registries() {
    pipeline::register_host();
    optimizers.add(typeid(optim::AdamW).name(), decode_rule<optim::AdamW>);
    optimizers.add(typeid(optim::SGD).name(), decode_rule<optim::SGD>);
    losses.add("mse", elementwise(mse_loss));
    losses.add("l1", elementwise(l1_loss));
    losses.add("cross_entropy", [](const Batch& logits, const Batch& classes) {
      return Loss{cross_entropy(logits.tensor(), classes.tensor(), Reduce::sum),
                  sum(classes.tensor() != ignore_index)};
    });
  }
};

Registries& registries() {
  static Registries instance;
  return instance;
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

void register_model(const std::string& name, const std::type_info& settings,
                    std::function<Model(const Parcel&)> make) {
  registries().models.add(name, {settings.name(), std::move(make)});
}

void register_model(const std::string& name, std::function<Model()> make) {
  register_model(name, typeid(std::monostate),
                 [make = std::move(make)](const Parcel&) { return make(); });
}

Model ModelSpec::make() const {
  const ModelMaker& maker = registries().models.find(name);
  if (maker.settings_type != type) {
    throw TypeError("the model '{}' was registered with settings of another type", name);
  }
  return maker.make(settings);
}

void register_loss(const std::string& name, LossFunction loss) {
  registries().losses.add(name, std::move(loss));
}

const LossFunction& find_loss(const std::string& name) { return registries().losses.find(name); }

void register_optimizer(const std::type_info& type, OptimizerSpec::Rule (*make)(const Parcel&)) {
  registries().optimizers.add(type.name(), make);
}

OptimizerSpec::Rule OptimizerSpec::make() const {
  try {
    return registries().optimizers.find(type)(settings);
  } catch (const InputError&) {
    throw InputError("the optimizer {} is not registered; call register_optimizer in main", type);
  }
}

}  // namespace troupe
