#include "troupe/pipeline/batch.hpp"

#include <algorithm>
#include <array>

#include "troupe/tensor/checksum.hpp"
#include "troupe/tensor/indexing.hpp"

namespace troupe {

Value::Value(Tensor tensor) {
  if (tensor.defined()) held_ = std::move(tensor);
}

Value Value::whole(Tensor tensor) {
  Value value(std::move(tensor));
  value.whole_ = true;
  return value;
}

template <class T>
const T& Value::as(std::string_view wanted) const {
  constexpr std::array kinds{"null",       "a tensor",      "a flag",
                             "an integer", "a real number", "a string"};
  if (const T* value = std::get_if<T>(&held_)) return *value;
  throw TypeError("the value is {}, not {}", kinds.at(held_.index()), wanted);
}

const Tensor& Value::tensor() const { return as<Tensor>("a tensor"); }
bool Value::flag() const { return as<bool>("a flag"); }
int64_t Value::integer() const { return as<int64_t>("an integer"); }
const std::string& Value::text() const { return as<std::string>("a string"); }

double Value::real() const {
  return std::holds_alternative<int64_t>(held_) ? static_cast<double>(integer())
                                                : as<double>("a number");
}

bool Value::is_same(const Value& other) const {
  if (held_.index() != other.held_.index() || whole_ != other.whole_) return false;
  if (!is_tensor()) return encode(*this).body == encode(other).body;
  const Tensor& a = tensor();
  const Tensor& b = other.tensor();
  return a.is(b) || (a.dtype() == b.dtype() && a.shape() == b.shape() &&
                     Checksum().add(a).text() == Checksum().add(b).text());
}

Batch Batch::dealt(const std::vector<Batch>& microbatches) {
  if (microbatches.empty()) throw ShapeError("dealt: there is no microbatch");
  Batch batch;
  for (const Batch& microbatch : microbatches) {
    if (microbatch.is_dealt()) throw TypeError("dealt: a microbatch is itself a dealt batch");
    batch.values_.insert(batch.values_.end(), microbatch.begin(), microbatch.end());
    batch.parts_.push_back({std::ssize(microbatch), microbatch.atomic_});
  }
  return batch;
}

const Tensor& Batch::tensor() const {
  if (!atomic_) throw TypeError("the batch is a list of {} values, not one tensor", size());
  return (*this)[0].tensor();
}

Tensors Batch::tensors() const {
  if (atomic_) throw TypeError("the batch is one tensor, not a list; use tensor()");
  return unpack();
}

const Value& Batch::operator[](size_t index) const {
  if (index >= size()) throw ShapeError("the batch has {} values, so none at {}", size(), index);
  return values_[index];
}

Value& Batch::operator[](size_t index) {
  static_cast<void>(std::as_const(*this)[index]);
  return values_[index];
}

void Batch::assign(std::vector<Value> values) {
  if (atomic_ && (values.size() != 1 || !values[0].is_tensor())) {
    throw TypeError("assign: an atomic batch takes one tensor");
  }
  if (is_dealt() && values.size() != size()) {
    throw ShapeError("assign: a dealt batch of {} values cannot take {}", size(), values.size());
  }
  values_ = std::move(values);
}

Tensors Batch::unpack() const {
  Tensors tensors;
  for (const Value& value : values_) {
    if (value.is_tensor()) tensors.push_back(value.tensor());
  }
  return tensors;
}

Batch Batch::repack(std::span<const Tensor> tensors) const {
  if (const size_t places = unpack().size(); tensors.size() != places) {
    throw ShapeError("repack: {} tensors do not fill {} places", tensors.size(), places);
  }
  Batch result = *this;
  for (size_t i = 0; Value & value : result.values_) {
    if (value.is_tensor()) value.held_ = tensors[i++];
  }
  return result;
}

void check(Device device, const Batch& batch) {
  const Tensors tensors = batch.unpack();
  if (tensors.empty()) throw TypeError("the batch has no tensor");
  for (const Tensor& tensor : tensors) {
    if (tensor.device() != device) {
      throw TypeError("the batch has a tensor on {}, not on {}", tensor.device(), device);
    }
  }
}

std::vector<Batch> scatter(const Batch& batch, int count) {
  if (count < 1) throw InputError("scatter: {} microbatches; use at least 1", count);
  if (std::ssize(batch.parts_) > count) {
    throw ShapeError("scatter: the batch is dealt into {} microbatches, but at most {} are wanted",
                     batch.parts_.size(), count);
  }
  std::vector<Batch> microbatches;
  for (auto next = batch.begin(); const Batch::Part& part : batch.parts_) {
    microbatches.emplace_back(std::vector(next, next + part.values)).atomic_ = part.atomic;
    next += part.values;
  }
  if (batch.is_dealt()) return microbatches;

  for (size_t i = 0; i < batch.size(); ++i) {
    if (!batch[i].is_split()) continue;
    const Tensor& tensor = batch[i].tensor();
    if (tensor.rank() == 0 || tensor.size(0) == 0) {
      throw ShapeError("scatter: value {} is {} and has no rows to divide; pass it as Value::whole",
                       i, tensor.shape());
    }
    const Tensors parts = chunk(tensor, std::min<int64_t>(count, tensor.size(0)));
    if (microbatches.empty()) microbatches.assign(parts.size(), batch);
    if (parts.size() != microbatches.size()) {
      throw ShapeError("scatter: value {} splits into {} microbatches, but an earlier one into {}",
                       i, parts.size(), microbatches.size());
    }
    for (size_t m = 0; m < parts.size(); ++m) microbatches[m][i] = parts[m];
  }
  if (microbatches.empty()) throw TypeError("scatter: the batch has no tensor to divide");
  return microbatches;
}

Batch gather(const std::vector<Batch>& microbatches) {
  if (microbatches.empty()) throw ShapeError("gather: there is nothing to join");
  Batch batch = microbatches.front();
  for (const Batch& microbatch : microbatches) {
    if (microbatch.size() != batch.size()) {
      throw ShapeError("gather: one microbatch has {} values and another {}", batch.size(),
                       microbatch.size());
    }
  }
  for (size_t i = 0; i < batch.size(); ++i) {
    if (!batch[i].is_split()) {
      const auto agrees = [&](const Batch& other) { return other[i].is_same(batch[i]); };
      if (std::ranges::all_of(microbatches, agrees)) continue;
      throw TypeError(
          "gather: value {} differs between microbatches, and has no rows to join; make it a "
          "tensor with a row for each sample",
          i);
    }
    Tensors parts;
    for (const Batch& microbatch : microbatches) parts.push_back(microbatch[i].tensor());
    batch[i] = cat(parts);
  }
  return batch;
}

}  // namespace troupe
