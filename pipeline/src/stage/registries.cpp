// The models and losses that nodes know by name.

#include "stage/host.hpp"
#include "troupe/actors/registry.hpp"
#include "troupe/pipeline/loss.hpp"
#include "troupe/pipeline/model.hpp"
#include "troupe/tensor/ops.hpp"

namespace troupe {
namespace {

struct ModelMaker {
  std::string settings_type;
  std::function<Model(const Parcel&)> make;
};

/// A loss that counts every element.
LossFunction elementwise(Tensor (*loss)(const Tensor&, const Tensor&, Reduce)) {
  return [loss](const Batch& output, const Batch& target) {
    return Loss{loss(output.tensor(), target.tensor(), Reduce::sum), target.tensor().numel()};
  };
}

struct Registries {
  Registry<ModelMaker> models{"model"};
  Registry<LossFunction> losses{"loss"};

  // Registering anything is what makes a program's nodes able to host stages.
  Registries() {
    pipeline::register_host();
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

}  // namespace troupe
