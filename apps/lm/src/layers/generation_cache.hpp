#pragma once

#include <map>
#include <string>
#include <vector>

#include "sampling/group.hpp"
#include "troupe/lm/architecture.hpp"
#include "troupe/tensor/module.hpp"
#include "troupe/tensor/paged_attention.hpp"

namespace troupe::lm {

/// What a partition's layers keep while generating. It decides nothing: each `Group` says which
/// pages and slots its sequences use.
class GenerationCache {
 public:
  /// All that a sequence's earlier tokens leave in a recurrent layer.
  struct Recurrent {
    Tensor recent;  ///< The convolution's last inputs.
    Tensor state;
  };

  /// The cosines and sines of the group's positions.
  struct Waves {
    Rotary rotary;
    Tensor cosines, sines;
  };

  /// Makes this the group at hand. Only the first layer that meets it has any work.
  void enter(const std::string& encoded_group, Device device);

  const Group& group() const { return group_; }
  const std::vector<PagedSequence>& sequences() const { return sequences_; }
  const Tensor& positions() const { return positions_; }
  /// Its tensors are undefined until a layer with these settings has set them for this group.
  Waves& waves(const Rotary& rotary);

  /// With room for the group. `key` is [time, heads, features].
  const PagedCache& pages(const nn::Module& layer, const Tensor& key);
  Recurrent& recurrent(const nn::Module& layer, const Segment& segment);

 private:
  std::string encoded_;
  Group group_;
  std::vector<PagedSequence> sequences_;
  Tensor positions_;
  std::vector<Waves> waves_;

  std::map<const nn::Module*, PagedCache> pages_;
  std::map<const nn::Module*, std::map<int64_t, Recurrent>> recurrent_;
};

}  // namespace troupe::lm
