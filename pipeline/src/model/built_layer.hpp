#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "troupe/pipeline/chain.hpp"
#include "troupe/pipeline/model.hpp"

namespace troupe {

/// One layer of a model, in memory.
class BuiltLayer {
 public:
  using NameFilter = std::function<bool(const std::string& name)>;

  /// The memory of the parameters for which `is_given` holds stays untouched. The others' initial
  /// values are drawn on the CPU, so they are the same on every device.
  BuiltLayer(const Model& model, int index, uint64_t seed, const NameFilter& is_given = {},
             Device device = {});

  int index() const { return index_; }
  const LayerSpec& spec() const { return spec_; }
  nn::Module& module() const { return *module_; }
  /// The parameters and buffers, under their full names.
  const std::vector<nn::NamedTensor>& tensors() const { return tensors_; }
  const Tensor& tensor(const std::string& name) const;

  /// With a `cache`, this is `BatchLayer::forward_cached`.
  Batch forward(const Batch& input, SkipTracker& skips, std::any* cache = nullptr) const;
  Batch forward(const Batch& input, SkipTracker& skips, const MicrobatchKey& key) const;

 private:
  void build(uint64_t seed);
  void fill(uint64_t seed, const NameFilter& needs_values);

  int index_;
  LayerSpec spec_;
  std::unique_ptr<nn::Module> module_;
  std::vector<nn::NamedTensor> tensors_;
};

}  // namespace troupe
