#include "store/kept_tensor.hpp"

#include <algorithm>
#include <cstring>

#include "troupe/tensor/creation.hpp"

namespace troupe::pipeline {
namespace {

TensorValues allocate_values(const MemoryLayout& layout) {
  TensorValues values{layout.updates};
  for (const MemoryLayout::Slot& slot : layout.slots) {
    values.slots[slot.name] = {empty({slot.bytes()}, DType::u8).storage(), slot.dtype, slot.shape,
                               slot.strides};
  }
  return values;
}

}  // namespace

int64_t MemoryLayout::Slot::bytes() const {
  if (shape.product() == 0) return 0;
  int64_t last = 0;
  for (int dim = 0; dim < shape.size(); ++dim) last += (shape[dim] - 1) * strides[dim];
  return (last + 1) * size_of(dtype);
}

int64_t MemoryLayout::bytes() const {
  int64_t sum = 0;
  for (const Slot& slot : slots) sum += slot.bytes();
  return sum;
}

KeptTensor::KeptTensor(TensorValues values, bool is_shared)
    : layout_{values.updates}, values_(std::move(values)), is_shared_(is_shared) {
  for (const auto& [name, x] : values_.slots) {
    layout_.slots.push_back({name, x.dtype(), x.shape(), x.strides()});
  }
}

KeptTensor::KeptTensor(MemoryLayout layout)
    : layout_(std::move(layout)), values_(allocate_values(layout_)) {}

void KeptTensor::for_each_part(int64_t position, int64_t bytes, const auto& visit) const {
  if (position < 0 || position + bytes > layout_.bytes()) {
    throw Error("{} bytes from byte {} do not fit a tensor of {}", bytes, position,
                layout_.bytes());
  }
  const std::scoped_lock lock(mutex_);
  for (int64_t start = 0; const MemoryLayout::Slot& slot : layout_.slots) {
    const int64_t first = std::max(position, start);
    const int64_t end = std::min(position + bytes, start + slot.bytes());
    std::byte* memory = values_.slots.at(slot.name).raw_data();
    if (first < end) visit(std::span(memory + (first - start), end - first), first - position);
    start += slot.bytes();
  }
}

void KeptTensor::read(int64_t position, std::span<std::byte> into) const {
  for_each_part(position, std::ssize(into), [&](std::span<std::byte> part, int64_t before) {
    std::memcpy(into.data() + before, part.data(), part.size());
  });
}

void KeptTensor::write(int64_t position, std::span<const std::byte> bytes) {
  for_each_part(position, std::ssize(bytes), [&](std::span<std::byte> part, int64_t before) {
    std::memcpy(part.data(), bytes.data() + before, part.size());
  });
}

std::optional<TensorValues> KeptTensor::share() {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(is_shared_, true)) return std::nullopt;
  TensorValues aliases = values_;
  for (auto& [name, x] : aliases.slots) x = x.detach();
  return aliases;
}

TensorValues KeptTensor::copy() const {
  TensorValues values = allocate_values(layout_);
  for (int64_t start = 0; const MemoryLayout::Slot& slot : layout_.slots) {
    read(start, {values.slots.at(slot.name).raw_data(), static_cast<size_t>(slot.bytes())});
    start += slot.bytes();
  }
  return values;
}

void KeptTensor::unshare() {
  TensorValues own = copy();
  const std::scoped_lock lock(mutex_);
  values_ = std::move(own);
  is_shared_ = false;
}

void KeptTensor::give_back() {
  const std::scoped_lock lock(mutex_);
  is_shared_ = false;
}

}  // namespace troupe::pipeline
