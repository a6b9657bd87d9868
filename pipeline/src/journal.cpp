#include "journal.hpp"

#include <memory>
#include <utility>

#include "troupe/tensor/checksum.hpp"

namespace troupe::pipeline {

std::vector<int64_t> Journal::bases() const {
  std::vector<int64_t> newest_first;
  for (const auto& [base, position] : bases_) newest_first.insert(newest_first.begin(), base);
  return newest_first;
}

void Journal::add(Entry entry) {
  bytes_ += entry.bytes += 128;  // For the entry itself.
  entries_.push_back(std::move(entry));
}

void Journal::drop_gradients() {
  for (size_t i = entries_.size(); i-- > 0 && entries_[i].effect != Effect::step;) {
    if (entries_[i].effect == Effect::gradients) bytes_ -= std::exchange(entries_[i], {}).bytes;
  }
}

void Journal::add_base(int64_t base, Position position) {
  if (position >= first_) bases_[base] = position;
}

void Journal::keep_bases(size_t count) {
  while (bases_.size() > count) bases_.erase(bases_.begin());
  for (const Position needed = bases_.empty() ? end() : bases_.begin()->second; first_ < needed;
       ++first_) {
    bytes_ -= entries_.front().bytes;
    entries_.pop_front();
  }
}

Tensor Keepsakes::operator()(const Tensor& x) {
  if (!x.defined()) return x;
  bytes += x.bytes();
  return x.detach().clone().requires_grad_(x.requires_grad());
}

Weights pinned(Weights weights) {
  for (auto& [name, tensor] : weights) {
    tensor.read = [name, read = tensor.read, first = std::make_shared<std::string>()] {
      const Tensor value = read();
      const std::string checksum = Checksum().add(value).text();
      if (first->empty()) *first = checksum;
      if (*first != checksum) throw Error("the '{}' that was loaded has changed since", name);
      return value;
    };
  }
  return weights;
}

}  // namespace troupe::pipeline
