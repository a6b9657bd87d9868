#include "driver/journal.hpp"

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
  constexpr int64_t own_bytes = 128;
  const bool was_settled = settled_ == end();
  entry.bytes += own_bytes;
  bytes_ += entry.bytes;
  const Entry& added = entries_.emplace_back(std::move(entry));
  if (added.borrows) borrowed_end_ = end();
  if (added.effect == Effect::gradients) return;
  settled_ = added.effect == Effect::step || was_settled ? std::optional(end()) : std::nullopt;
}

void Journal::drop_gradients() {
  for (Entry& entry : std::views::reverse(entries_)) {
    if (entry.effect == Effect::step) return;
    if (entry.effect == Effect::gradients) bytes_ -= std::exchange(entry, {}).bytes;
  }
}

void Journal::add_base(int64_t base, Position position) {
  if (position >= first_) bases_[base] = position;
}

void Journal::keep_bases(size_t count) {
  while (bases_.size() > count) bases_.erase(bases_.begin());
  forget_before(bases_.empty() ? end() : bases_.begin()->second);
}

void Journal::forget_borrowed() { forget_before(borrowed_end_); }

void Journal::forget_before(Position position) {
  std::erase_if(bases_, [position](const auto& base) { return base.second < position; });
  for (; first_ < position; ++first_) {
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
