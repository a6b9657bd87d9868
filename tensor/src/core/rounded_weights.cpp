#include "troupe/tensor/rounded_weights.hpp"

#include <algorithm>
#include <utility>

#include "core/capture.hpp"
#include "core/layout.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe {
namespace {

thread_local RoundedWeights* thread_rounded_weights = nullptr;

Tensor all_floats_of(const std::shared_ptr<Storage>& storage) {
  return {storage, DType::f32, {storage->bytes() / size_of(DType::f32)}, {1}};
}

}  // namespace

RoundedWeights::Scope::Scope(RoundedWeights& weights) : outer_(thread_rounded_weights) {
  std::erase_if(weights.copies_, [](const auto& entry) { return entry.first.expired(); });
  for (auto& [source, copy] : weights.copies_) {
    const std::shared_ptr<Storage> storage = source.lock();
    if (!storage || storage->version() == copy.version) continue;
    transfer(copy.rounded, all_floats_of(storage));
    copy.version = storage->version();
  }
  thread_rounded_weights = &weights;
}

RoundedWeights::Scope::~Scope() { thread_rounded_weights = outer_; }

Tensor RoundedWeights::find(const Tensor& weight) {
  if (thread_rounded_weights == nullptr || weight.dtype() != DType::f32) return {};
  const Copy* copy = thread_rounded_weights->copy_of(weight.storage());
  if (copy == nullptr || copy->version != weight.storage()->version()) return {};
  return {copy->rounded.storage(), DType::bf16, weight.shape(), weight.strides(), weight.offset()};
}

// A capture runs nothing, so it can use a copy but not make one.
const RoundedWeights::Copy* RoundedWeights::copy_of(const std::shared_ptr<Storage>& storage) {
  const bool is_capturing = Capture::current() != nullptr;
  if (!is_capturing && current_stream(storage->device()) != stream_) return nullptr;
  if (const auto found = copies_.find(storage); found != copies_.end()) return &found->second;
  if (is_capturing || std::ranges::count(weights_, storage, &Tensor::storage) == 0) return nullptr;
  return &(copies_[storage] = {all_floats_of(storage).to(DType::bf16), storage->version()});
}

}  // namespace troupe
