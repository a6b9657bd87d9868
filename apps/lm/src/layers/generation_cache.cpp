#include "layers/generation_cache.hpp"

#include <algorithm>

#include "troupe/tensor/creation.hpp"

namespace troupe::lm {

void GenerationCache::enter(const std::string& encoded_group, Device device) {
  if (encoded_group == encoded_) return;
  group_ = decode<Group>({encoded_group});
  sequences_.clear();
  waves_.clear();
  std::vector<int64_t> positions;
  for (const Segment& segment : group_.segments) {
    sequences_.push_back({segment.cached, segment.length, segment.pages});
    for (int64_t i = 0; i < segment.length; ++i) positions.push_back(segment.cached + i);
  }
  positions_ = tensor(positions).to(device);
  encoded_ = encoded_group;
}

GenerationCache::Waves& GenerationCache::waves(const Rotary& rotary) {
  const auto found = std::ranges::find(waves_, rotary, &Waves::rotary);
  return found != waves_.end() ? *found : waves_.emplace_back(Waves{rotary});
}

const PagedCache& GenerationCache::pages(const nn::Module& layer, const Tensor& key) {
  PagedCache& cache = pages_[&layer];
  const int64_t slots = group_.cache_pages * page_tokens;
  if (cache.keys.defined() && cache.keys.size(1) >= slots) return cache;
  const TensorOptions options{key.device().is_cpu() ? DType::f32 : key.dtype(), key.device()};
  for (Tensor* part : {&cache.keys, &cache.values}) {
    const Tensor larger = empty({key.size(1), slots, key.size(2)}, options);
    if (part->defined()) larger.narrow(1, 0, part->size(1)).copy_(*part);
    *part = larger;
  }
  return cache;
}

GenerationCache::Recurrent& GenerationCache::recurrent(const nn::Module& layer,
                                                       const Segment& segment) {
  Recurrent& kept = recurrent_[&layer][segment.slot];
  if (segment.cached == 0) kept = {};
  return kept;
}

}  // namespace troupe::lm
