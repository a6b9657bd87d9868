#include "stage/snapshot.hpp"

#include "partition/stage_weights.hpp"

namespace troupe::pipeline {

void Snapshot::take(uint64_t id, std::vector<StateItem> items, Tensors tensors) {
  const std::scoped_lock lock(mutex_);
  id_ = id;
  items_ = std::move(items);
  tensors_ = std::move(tensors);
}

Tensor Snapshot::read(const ReadChunk& request) {
  const auto& [snapshot, number, item, first, count] = request;
  const std::scoped_lock lock(mutex_);
  if (snapshot != id_) return {};
  Tensor& x = tensors_.at(item);
  const int64_t elements = items_[item].shape.product();
  // A matrix may have gaps between its rows.
  const Tensor rows = x.is_contiguous() ? x.view({x.numel()}) : x;
  const int64_t width = elements / rows.size(0);
  const Tensor part = host_copy(rows.slice(0, first / width, (first + count + width - 1) / width),
                                items_[item].dtype);
  if (first + count == elements) x = {};
  return part.view({part.numel()}).narrow(0, first % width, count);
}

}  // namespace troupe::pipeline
