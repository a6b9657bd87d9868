#pragma once

// The usual layers, with PyTorch's parameter names, shapes and initial distributions.

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "troupe/tensor/module.hpp"

namespace troupe::nn {

class Linear : public Layer {
 public:
  Linear(int64_t in, int64_t out, bool with_bias = true);
  Tensor forward(const Tensor& x) override;

  Tensor weight;  ///< [out, in]
  Tensor bias;
};

class Embedding : public Layer {
 public:
  Embedding(int64_t rows, int64_t width, Init init = init::normal(1));
  Tensor forward(const Tensor& ids) override;

  Tensor weight;
};

class LayerNorm : public Layer {
 public:
  explicit LayerNorm(int64_t width, double eps = 1e-5);
  Tensor forward(const Tensor& x) override;

  Tensor weight;
  Tensor bias;

 private:
  double eps_;
};

class RmsNorm : public Layer {
 public:
  explicit RmsNorm(int64_t width, double eps = 1e-6);
  Tensor forward(const Tensor& x) override;

  Tensor weight;

 private:
  double eps_;
};

class Dropout : public Layer {
 public:
  explicit Dropout(double p) : p_(p) {}
  Tensor forward(const Tensor& x) override;

 private:
  double p_;
};

/// A function without parameters as a layer: `Apply(relu)`.
class Apply : public Layer {
 public:
  explicit Apply(std::function<Tensor(const Tensor&)> function) : function_(std::move(function)) {}
  Tensor forward(const Tensor& x) override { return function_(x); }

 private:
  std::function<Tensor(const Tensor&)> function_;
};

/// Layers in a row, named "0", "1" and so on.
class Sequential : public Layer {
 public:
  template <class L, class... Args>
  L& add(Args&&... args) {
    L& layer = add_module<L>(std::to_string(layers_.size()), std::forward<Args>(args)...);
    layers_.push_back(&layer);
    return layer;
  }
  Tensor forward(const Tensor& x) override;

 private:
  std::vector<Layer*> layers_;
};

}  // namespace troupe::nn
