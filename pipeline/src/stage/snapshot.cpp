#include "stage/snapshot.hpp"

#include "partition/stage_weights.hpp"

namespace troupe::pipeline {

void Snapshot::take(std::string reader, Tensors tensors) {
  const std::scoped_lock lock(mutex_);
  reader_ = std::move(reader);
  tensors_ = std::move(tensors);
  is_preserved_ = false;
}

void Snapshot::preserve() {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(is_preserved_, true)) return;
  for (Tensor& x : tensors_) {
    if (x.defined()) x = host_copy(x);
  }
}

Tensor Snapshot::read(const std::string& reader, size_t item, int64_t first, int64_t count) {
  const std::scoped_lock lock(mutex_);
  if (reader != reader_) throw Error("a later snapshot has replaced this one");
  Tensor& x = tensors_.at(item);
  // A matrix may have gaps between its rows.
  const Tensor rows = x.is_contiguous() ? x.view({x.numel()}) : x;
  const int64_t width = rows.numel() / rows.size(0);
  const Tensor part = host_copy(rows.slice(0, first / width, (first + count + width - 1) / width));
  if (first + count == x.numel()) x = {};
  return part.view({part.numel()}).narrow(0, first % width, count);
}

void Snapshot::release(const std::string& reader) {
  const std::scoped_lock lock(mutex_);
  if (reader == reader_) tensors_.clear();
}

}  // namespace troupe::pipeline
