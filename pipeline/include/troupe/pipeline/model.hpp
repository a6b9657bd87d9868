#pragma once

#include <any>
#include <concepts>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <typeinfo>
#include <utility>
#include <vector>

#include "troupe/actors/wire.hpp"
#include "troupe/pipeline/batch.hpp"
#include "troupe/pipeline/skip.hpp"
#include "troupe/tensor/module.hpp"

namespace troupe {

/// A layer that takes or gives anything other than one tensor. For one tensor, use `nn::Layer`.
class BatchLayer : public nn::Module {
 public:
  virtual Batch forward(const Batch& input) = 0;
  /// For `Pipe::predict_cached`. The layers of a partition share `cache`, which is empty at the
  /// start of a session, and keeps what they leave there from one pass to the next.
  virtual Batch forward_cached(const Batch& input, std::any& /*cache*/) { return forward(input); }
};

/// How a pipe's stage on the CPU holds a frozen f32 matrix. A layer may choose other than
/// `as_built` for one that it reads only as the weight of `linear`, `affine` or `embedding`.
enum class Holding : uint8_t {
  as_built,
  as_stored,  ///< In f16 or bf16, if `PipeOptions::weights` has it so. That changes no result.
  q8,         ///< In blocks, if its rows divide into them, and otherwise `as_stored`.
  q4,
};

/// How to build one layer. A pipeline may be cut between any two.
struct LayerSpec {
  std::string name;
  std::function<std::unique_ptr<nn::Module>()> build;  ///< An `nn::Layer` or a `BatchLayer`.
  /// What its parameters' names begin with; by default `name`. Layers may share one.
  std::optional<std::string> prefix;
  Skips skips;
  /// Its work relative to the other layers'; by default its number of parameters.
  std::optional<double> cost;
  /// For each parameter, by its full name; by default `as_built`.
  std::function<Holding(const std::string& name)> holding;
};

/// A row of layers that are not built yet, so that each node can build only its own.
///
/// A layer's output may depend on its input, its skips, its parameters and buffers, and on random
/// numbers. It must not change its input or its buffers in `forward`; see `Module::observe`.
struct Model {
  /// Two parameters that are one. Only `leader` is saved, loaded and counted.
  struct Tie {
    std::string leader, follower;
  };

  std::vector<LayerSpec> layers;
  std::vector<Tie> ties;

  /// Appends an `L(args...)`. The result is valid until the next call.
  template <class L, class... Args>
    requires std::derived_from<L, nn::Layer> || std::derived_from<L, BatchLayer>
  LayerSpec& add(std::string name, Args&&... args) {
    layers.push_back({std::move(name), [... args = std::forward<Args>(args)] {
                        return std::make_unique<L>(args...);
                      }});
    return layers.back();
  }
};

/// The names and shapes under which the model is saved. It touches no parameter's memory.
std::map<std::string, Shape> tensor_shapes(const Model& model);

/// Named facts about a run, such as {"data", "a checksum"}.
using Facts = std::map<std::string, std::string>;

/// A registered model's name and settings: all that a node needs to build it.
struct ModelSpec {
  ModelSpec() = default;
  ModelSpec(const char* name) : ModelSpec(name, std::monostate()) {}
  template <class Settings>
  ModelSpec(std::string name, const Settings& settings)
      : name(std::move(name)), type(typeid(Settings).name()), settings(encode(settings)) {}

  Model make() const;

  std::string name;
  std::string type;
  Parcel settings;
  /// What a resumed run must share with its checkpoint. By default that is the name and a checksum
  /// of the settings, so that a field that is added to them makes earlier checkpoints unusable.
  /// Only the driver has it.
  Facts identity;

  TROUPE_FIELDS(name, type, settings.body, settings.tensors)
};

/// Troupe's own, for the two below.
void register_model(const std::string& name, const std::type_info& settings,
                    std::function<Model(const Parcel&)> make);

/// Call one of these for each model at the start of `main`, so that nodes know it too. `Settings`
/// is any sendable type, such as a struct with `TROUPE_FIELDS`.
void register_model(const std::string& name, std::function<Model()> make);

template <class Settings>
void register_model(const std::string& name, Model (*make)(const Settings&)) {
  register_model(name, typeid(Settings),
                 [make](const Parcel& settings) { return make(decode<Settings>(settings)); });
}

}  // namespace troupe
