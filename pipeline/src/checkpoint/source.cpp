#include "checkpoint/source.hpp"

#include <mutex>

#include "troupe/tensor/checksum.hpp"
#include "troupe/tensor/lazy_rows.hpp"

namespace troupe::pipeline {

/// The checksum that every reading of a tensor must have.
struct WeightSource::Pin {
  std::mutex mutex;
  std::string checksum;  ///< Empty until the first reading.
  std::string source;    ///< For a frozen weight that checkpoints refer to: where it was.
};

namespace {

using Pin = WeightSource::Pin;

[[noreturn]] void refuse_source(const std::string& weight, const std::string& source,
                                const std::string& problem) {
  throw ChangedSource(
      "the run needs its frozen weight '{}' from {}, and {}; put the original back, or resume with "
      "a copy of it",
      weight, source, problem);
}

std::string describe(const std::string& source) {
  return source.empty() ? "PipeOptions::weights" : source;
}

/// A pass over a tensor's rows, which checks them all as it gives the last.
class CheckedRows {
 public:
  CheckedRows(std::string name, std::string place, LazyTensor tensor, std::shared_ptr<Pin> pin)
      : name_(std::move(name)),
        place_(std::move(place)),
        tensor_(std::move(tensor)),
        pin_(std::move(pin)) {}

  Tensor operator()(int64_t first, int64_t count) {
    const Tensor rows = read(first, count);
    checksum_->add(rows);
    if (first + count == row_count(tensor_.shape)) check();
    return rows;
  }

 private:
  Tensor read(int64_t first, int64_t count) try {
    if (!rows_) rows_ = open_rows(tensor_, name_);
    return rows_(first, count);
  } catch (const InputError& error) {
    if (pin_->source.empty()) throw;
    refuse_source(name_, pin_->source, error.what());
  }

  void check() const {
    const std::scoped_lock lock(pin_->mutex);
    if (pin_->checksum.empty()) pin_->checksum = checksum_->text();
    if (pin_->checksum == checksum_->text()) return;
    if (pin_->source.empty()) throw Error("the '{}' that was loaded has changed since", name_);
    refuse_source(name_, pin_->source,
                  place_ == pin_->source ? "it has changed there"
                                         : fmt::format("the one in {} differs", describe(place_)));
  }

  std::string name_, place_;
  LazyTensor tensor_;
  std::shared_ptr<Pin> pin_;
  RowReader rows_;
  std::shared_ptr<Checksum> checksum_ = std::make_shared<Checksum>();
};

LazyTensor pinned(const std::string& name, const std::string& place, const LazyTensor& tensor,
                  const std::shared_ptr<Pin>& pin) {
  return lazy_rows(tensor.shape, tensor.dtype,
                   [=] { return CheckedRows(name, place, tensor, pin); });
}

/// The weight that an entry refers to, from `given`.
LazyTensor read_from(const Weights& given, const std::string& source,
                     const CheckpointManifest::Entry& entry) {
  const StateItem& item = entry.item;
  const auto found = given.find(item.name);
  if (found == given.end()) {
    return {item.shape, item.dtype, [name = item.name, source]() -> Tensor {
              refuse_source(name, source, "checkpoint_weights was not given it");
            }};
  }
  const auto pin = std::make_shared<Pin>();
  pin->checksum = entry.checksum;
  pin->source = source;
  return pinned(item.name, source, found->second, pin);
}

/// Whether `given` gives a stage the values of that entry.
bool equals(const LazyTensor& given, const CheckpointManifest::Entry& held) {
  const DType dtype = held.item.dtype;
  if (given.dtype != dtype && !(is_floating(given.dtype) && is_floating(dtype))) return false;
  return entry_checksum(converted(given, dtype)) == held.checksum;
}

}  // namespace

LazyTensor pinned(const std::string& name, const LazyTensor& tensor) {
  return pinned(name, "", tensor, std::make_shared<Pin>());
}

WeightSource::WeightSource(std::string name, const Weights& given, const Inventory& inventory)
    : name_(std::move(name)) {
  Weights weights;
  for (const TensorInfo& info : inventory) {
    if (!info.given) continue;
    const std::string& weight = info.owner.name;
    const std::shared_ptr<Pin>& pin = pins_[weight] = std::make_shared<Pin>();
    weights[weight] = pinned(weight, name_, given.at(weight), pin);
    if (is_frozen(info)) frozen_.insert(weight);
    if (name_.empty() || !is_frozen(info)) continue;
    pin->source = name_;
    sourced_.insert(weight);
  }
  weights_ = std::make_shared<const Weights>(std::move(weights));
}

void WeightSource::check_frozen() const {
  for (const std::string& weight : frozen_) {
    for_each_piece(weights_->at(weight), [](const Tensor&) {}, weight);
  }
}

std::string WeightSource::checksum(const std::string& weight) const {
  Pin& pin = *pins_.at(weight);
  const std::scoped_lock lock(pin.mutex);
  return pin.checksum;
}

void WeightSource::resume(const Checkpoint& checkpoint) {
  const CheckpointManifest& manifest = checkpoint.manifest;
  for (const auto& [item, checksum, shard] : manifest.sourced) {
    const auto pin = pins_.find(item.name);
    if (pin == pins_.end()) {
      refuse_source(item.name, manifest.source, describe(name_) + " has no such tensor");
    }
    pin->second->checksum = checksum;
    pin->second->source = manifest.source;
    frozen_.insert(item.name);
  }
  for (const CheckpointManifest::Entry& held : manifest.entries) {
    const std::string& weight = held.item.name;
    if (!held.item.slot.empty()) continue;
    if (sourced_.contains(weight) && equals(weights_->at(weight), held)) continue;
    sourced_.erase(weight);
    frozen_.erase(weight);
  }
}

}  // namespace troupe::pipeline

troupe::Weights troupe::checkpoint_weights(const std::filesystem::path& folder,
                                           const Weights& source) {
  const std::optional<pipeline::Checkpoint> checkpoint = pipeline::newest_checkpoint(folder);
  if (!checkpoint) return {};
  const pipeline::CheckpointManifest& manifest = checkpoint->manifest;
  Weights weights;
  for (size_t i = 0; i < manifest.entries.size(); ++i) {
    const pipeline::StateItem& item = manifest.entries[i].item;
    if (item.slot.empty()) weights[item.name] = checkpoint->tensors[i];
  }
  for (const auto& entry : manifest.sourced) {
    weights[entry.item.name] = pipeline::read_from(source, manifest.source, entry);
  }
  return weights;
}
