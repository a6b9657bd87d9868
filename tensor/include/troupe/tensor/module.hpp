#pragma once

#include <cstdint>
#include <functional>
#include <memory>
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

/// Until the scope ends, new modules leave their parameters uninitialized and their memory
/// untouched, for the caller to initialize, load or only inspect.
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

/// A tree of named parameters. Members declare themselves where they are initialized:
///
///     struct Mlp : nn::Layer {
///       nn::Linear& up = add_module<nn::Linear>("up", 64, 256);
///       Tensor gain = add_parameter("gain", {256}, nn::init::constant(1));
///       Tensor forward(const Tensor& x) override { return gain * relu(up(x)); }
///     };
class Module {
 public:
  Module() = default;
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  virtual ~Module() = default;

  /// Parameters and buffers: the module's own, then each child's, in the order of declaration.
  std::vector<NamedTensor> named_tensors(std::string_view prefix = {}) const;
  Tensors parameters() const;

  Weights weights() const;
  /// Copies in every parameter and buffer. If one is missing or has another shape, none changes.
  void load(const Weights& weights);

  bool is_training() const { return training_; }
  void train(bool training = true);
  void eval() { train(false); }
  /// Stops, or resumes, the recording of gradients for all parameters.
  void freeze(bool frozen = true);
  /// Moves everything to the device, and converts what is floating point.
  void to(TensorOptions options);

 protected:
  /// A matrix may get gaps between its rows, which makes matmul faster; `reshape` still works.
  Tensor add_parameter(std::string name, const Shape& shape, Init init);
  Tensor add_buffer(std::string name, Tensor value);

  template <class M, class... Args>
  M& add_module(std::string name, Args&&... args) {
    auto child = std::make_unique<M>(std::forward<Args>(args)...);
    M& added = *child;
    adopt(std::move(name), std::move(child));
    return added;
  }

 private:
  void adopt(std::string name, std::unique_ptr<Module> child);
  void check_name(const std::string& name) const;

  std::vector<NamedTensor> tensors_;
  std::vector<std::pair<std::string, std::unique_ptr<Module>>> children_;
  bool training_ = true;
};

/// A module that maps one tensor to another.
class Layer : public Module {
 public:
  virtual Tensor forward(const Tensor& x) = 0;
  Tensor operator()(const Tensor& x) { return forward(x); }
};

}  // namespace troupe::nn
