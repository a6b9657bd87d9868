#include "pipe/weight_snapshots.hpp"

namespace troupe::pipeline {

struct WeightSnapshots::Snapshot {
  std::weak_ptr<DriverClient> pipe;
  int index = 0;
  Tensor copy;
  bool keeps_reads = false;
  bool is_lost = false;  // It has changed, and there was no room for a copy.
};

struct WeightSnapshots::Reader {
  Tensor operator()() const {
    if (snapshot->copy.defined()) return snapshot->copy.clone();
    if (snapshot->is_lost) {
      throw Error(
          "the pipe has changed these weights, and the driver had no room to keep them; save() "
          "them to a file instead");
    }
    const auto pipe = snapshot->pipe.lock();
    if (!pipe) throw Error("the pipe that held these weights is gone");
    const Tensor value = pipe->perform(FetchTensor{snapshot->index}).tensors.front();
    if (snapshot->keeps_reads) snapshot->copy = value.clone();
    return value;
  }

  std::shared_ptr<Snapshot> snapshot;
};

Weights WeightSnapshots::take() {
  Weights weights;
  for (int index = 0; const TensorInfo& info : pipe_.lock()->spec().job.inventory) {
    std::shared_ptr<Snapshot> snapshot = uncopied_[index].lock();
    if (!snapshot) uncopied_[index] = snapshot = std::make_shared<Snapshot>(Snapshot{pipe_, index});
    weights[info.owner.name] = {info.shape, info.dtype, Reader{snapshot}};
    ++index;
  }
  return weights;
}

void WeightSnapshots::before_step() {
  copy_out([](const TensorInfo& info) { return info.trained || !info.is_parameter; });
}

Weights WeightSnapshots::before_load(const Weights& loaded) {
  Weights changed;
  for (size_t index = 0; const TensorInfo& info : pipe_.lock()->spec().job.inventory) {
    const LazyTensor& given = find_weight(loaded, info.owner.name, info.shape);
    const std::shared_ptr<Snapshot> present = uncopied_[index++].lock();
    const auto* reader = given.read.target<Reader>();
    if (reader == nullptr || reader->snapshot != present) changed[info.owner.name] = given;
  }
  copy_out([&](const TensorInfo& info) { return changed.contains(info.owner.name); });
  copy_sources_of(changed);
  return changed;
}

// A loaded tensor may be computed from one that stays as it is, and nothing can be fetched during a
// load. A trial read shows which those are.
void WeightSnapshots::copy_sources_of(const Weights& changed) {
  std::vector<std::shared_ptr<Snapshot>> held;
  for (const std::weak_ptr<Snapshot>& snapshot : uncopied_) {
    if (!snapshot.expired()) held.emplace_back(snapshot)->keeps_reads = true;
  }
  if (held.empty()) return;
  for (const auto& [name, tensor] : changed) tensor.read();
  for (const std::shared_ptr<Snapshot>& snapshot : held) {
    snapshot->keeps_reads = false;
    if (snapshot->copy.defined()) uncopied_[snapshot->index].reset();
  }
}

void WeightSnapshots::copy_out(const std::function<bool(const TensorInfo&)>& will_change) {
  const std::shared_ptr<DriverClient> pipe = pipe_.lock();
  std::vector<std::shared_ptr<Snapshot>> due;
  int64_t bytes = 0;
  for (size_t index = 0; const TensorInfo& info : pipe->spec().job.inventory) {
    auto snapshot = uncopied_[index++].lock();
    if (!snapshot || !will_change(info)) continue;
    bytes += info.shape.product() * size_of(info.dtype);
    due.push_back(std::move(snapshot));
  }
  if (due.empty()) return;
  const int64_t room = available_memory();  // 0 if it is not known.
  for (const std::shared_ptr<Snapshot>& snapshot : due) {
    if (room == 0 || bytes <= room / 2) snapshot->copy = Reader{snapshot}();
    snapshot->is_lost = !snapshot->copy.defined();
    uncopied_[snapshot->index].reset();
  }
}

}  // namespace troupe::pipeline
