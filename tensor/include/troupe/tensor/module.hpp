#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "troupe/tensor/tensor.hpp"
#include "troupe/tensor/weights.hpp"

namespace troupe::nn {

/// Gives a parameter its first values, in place.
using Init = std::function<void(const Tensor&)>;

namespace init {
Init constant(double value);
Init uniform(double low, double high);
Init normal(double deviation);
}  // namespace init

/// Until the scope ends, the calling thread's new modules leave their parameters uninitialized and
/// their memory untouched, for the caller to initialize, load or only inspect.
class [[nodiscard]] SkipInit {
 public:
  SkipInit();
  SkipInit(const SkipInit&) = delete;
  SkipInit& operator=(const SkipInit&) = delete;
  ~SkipInit();

 private:
  bool outer_;
};

/// A parameter, or a buffer: state that is saved but not trained.
struct NamedTensor {
  std::string name;  ///< The path from the root module, joined by dots.
  Tensor tensor;
  Init init;  ///< Null for a buffer.

  bool is_parameter() const { return init != nullptr; }
  /// Gives a parameter the values that `seed` and its name determine.
  void initialize(uint64_t seed) const;
};

Tensors parameters_of(const std::vector<NamedTensor>& tensors);
/// Copies of the values, which later changes to `tensors` do not affect.
Weights weights_of(const std::vector<NamedTensor>& tensors);
/// Loads each of `tensors` from `weights`. It is an `InputError`, and no tensor changes, if a
/// weight is missing or has another shape, or if two tied tensors would get different values.
void load_into(const std::vector<NamedTensor>& tensors, const Weights& weights);

/// Makes `follower` the same parameter as `leader`: what is done to either is done to both. Their
/// gradients add up in `leader.grad()`, and an optimizer updates them once. Unequal shapes are a
/// `ShapeError`.
void tie(const Tensor& leader, const Tensor& follower);

class Module;

/// Troupe's own. Collects the reports that modules pass to `Module::observe`, so that their buffers
/// change once per step, or not at all if the step is dropped.
class Observations {
 public:
  /// Until the scope ends, the calling thread's observations go to `into`.
  class [[nodiscard]] Scope {
   public:
    explicit Scope(Observations& into);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    Observations* outer_;
  };

  /// Has each module update its buffers. The modules must still exist.
  void apply();
  void clear() { by_module_.clear(); }
  /// Appends copies of what `other` has collected.
  void add_copies(const Observations& other);
  /// One module's reports, in the order in which it made them.
  Tensors& of(Module& module) { return by_module_[&module]; }

 private:
  std::map<Module*, Tensors> by_module_;
};

/// A tree of named parameters. Members declare themselves where they are initialized:
///
///     struct Mlp : nn::Layer {
///       nn::Linear& up = add_module<nn::Linear>("up", 64, 256);
///       Tensor gain = add_parameter("gain", {256}, nn::init::constant(1));
///       Tensor forward(const Tensor& x) override { return gain * relu(up(x)); }
///     };
///
/// A name that is empty or already taken throws. Several threads may run `forward` at once unless
/// it changes buffers, as batch norm does in training. Any change to a module needs exclusive
/// access.
class Module {
 public:
  Module() = default;
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  virtual ~Module() = default;

  /// Parameters and buffers: the module's own, then each child's, in the order of declaration.
  std::vector<NamedTensor> named_tensors(std::string_view prefix = {}) const;
  /// This module, and then each child's `modules()`.
  std::vector<Module*> modules();
  Tensors parameters() const { return parameters_of(named_tensors()); }
  Weights weights() const { return weights_of(named_tensors()); }
  // NOLINTNEXTLINE(readability-make-member-function-const): it writes through the handles.
  void load(const Weights& weights) { load_into(named_tensors(), weights); }

  bool is_training() const { return mode(); }
  void train(bool training = true);
  void eval() { train(false); }
  /// Stops, or resumes, the recording of gradients for all parameters.
  void freeze(bool frozen = true);
  /// Moves all parameters and buffers to a device, converts the floating-point ones to a type, or
  /// both. Handles and ties stay valid, and gradients go along. An integer type is a `TypeError`.
  void to(TensorOptions options);
  void to(Device device);
  void to(DType dtype);

 protected:
  /// A matrix may get padding between its rows, which makes matmul faster; `reshape` still works.
  Tensor add_parameter(std::string name, const Shape& shape, Init init);
  Tensor add_buffer(std::string name, Tensor value);

  template <class M, class... Args>
  M& add_module(std::string name, Args&&... args) {
    auto child = std::make_unique<M>(std::forward<Args>(args)...);
    M& added = *child;
    adopt(std::move(name), std::move(child));
    return added;
  }

  /// How `forward` changes buffers, such as running statistics: it reports what it saw, and
  /// `update_buffers` gets the reports. In a plain module that happens at once. A pipeline passes
  /// all the microbatches' reports together, in order, and only if the step is applied.
  void observe(const Tensor& report);
  virtual void update_buffers(const Tensors& /*reports*/) {}

  /// Troupe's own: makes a graph that is being captured depend on this module's list of members.
  void note_read() const;

 private:
  friend class Observations;

  void convert(std::optional<DType> dtype, std::optional<Device> device) const;
  void adopt(std::string name, std::unique_ptr<Module> child);
  /// Throws unless `name` is free for a new member, and makes graphs that read this module
  /// obsolete.
  void claim_name(const std::string& name);
  bool& mode() const;

  std::vector<NamedTensor> tensors_;
  std::vector<std::pair<std::string, std::unique_ptr<Module>>> children_;
  std::shared_ptr<bool> training_ = std::make_shared<bool>(true);
  // A token that graphs watch. It is dropped when the module gains a member.
  mutable std::shared_ptr<void> identity_;
};

/// A module that maps one tensor to another.
class Layer : public Module {
 public:
  virtual Tensor forward(const Tensor& x) = 0;
  Tensor operator()(const Tensor& x) {
    note_read();
    return forward(x);
  }
};

}  // namespace troupe::nn
