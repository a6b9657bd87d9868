#include "driver/journal.hpp"

#include <algorithm>
#include <ranges>

namespace troupe::pipeline {
namespace {

/// Replaces each tensor by a copy, and adds up their bytes.
Tensors copied(Tensors tensors, int64_t& bytes) {
  for (Tensor& x : tensors) {
    if (!x.defined()) continue;
    bytes += x.bytes();
    x = x.detach().clone().requires_grad_(x.requires_grad());
  }
  return tensors;
}

}  // namespace

void Journal::add(Operation operation) {
  const Effect effect = effect_of(operation);
  int64_t bytes = sizeof(Entry);
  if (auto* run = std::get_if<RunBatch>(&operation); run != nullptr && run->fit) {
    if (extend_last(*run->fit)) return;
    operation = FitSteps(*run->fit);
    fit_end_ = end() + 1;
  } else if (run != nullptr) {
    run->input = run->input.repack(copied(run->input.unpack(), bytes));
    run->target = run->target.repack(copied(run->target.unpack(), bytes));
  } else if (auto* backward = std::get_if<RunBackward>(&operation)) {
    for (Tensors& gradients : backward->gradients) gradients = copied(gradients, bytes);
  } else if (const auto* load = std::get_if<LoadState>(&operation)) {
    bytes += load->kept_bytes;
  }

  has_gradients_ = effect != Effect::step && (has_gradients_ || holds<RunBatch>(operation));
  entries_.push_back({std::move(operation), bytes});
  bytes_ += bytes;
  if (!has_gradients_) {
    before_gradients_ = end();
  } else if (effect != Effect::gradients) {
    before_gradients_.reset();
  }
}

// A checkpoint lies between two entries, so an entry cannot grow past a mark.
bool Journal::extend_last(const FitSteps& steps) {
  if (entries_.empty() || last_mark_ == end()) return false;
  auto* last = std::get_if<FitSteps>(&entries_.back().operation);
  if (last == nullptr || last->rates != steps.rates) return false;
  last->last = steps.last;
  return true;
}

void Journal::drop_gradients() {
  has_gradients_ = false;
  before_gradients_ = end();
  for (Entry& entry : std::views::reverse(entries_)) {
    const Effect effect = effect_of(entry.operation);
    if (effect == Effect::step) return;
    if (effect == Effect::gradients) bytes_ -= std::exchange(entry, {}).bytes;
  }
}

std::optional<Journal::Position> Journal::mark(bool has_gradients) {
  const std::optional<Position> position = has_gradients ? before_gradients_ : end();
  last_mark_ = end();
  return position;
}

bool Journal::has_durable_base() const { return std::ranges::any_of(bases_, &Base::is_durable); }

Journal::Position Journal::present() const {
  return !entries_.empty() && holds<FitSteps>(entries_.back().operation) ? end() - 1 : end();
}

void Journal::add_base(Base base) {
  if (base.kind == Base::Kind::checkpoint) drop_checkpoint(base.version.steps);
  if (base.position < first_) return;
  std::erase_if(bases_, [&](const Base& other) {
    return other.kind == base.kind && other.version.id == base.version.id;
  });
  const auto age = [](const Base& any) { return std::pair(any.version.steps, any.position); };
  const auto place = std::ranges::upper_bound(bases_, age(base), {}, age);
  bases_.insert(place, std::move(base));
}

void Journal::drop_checkpoint(int64_t steps) {
  std::erase_if(bases_, [steps](const Base& base) {
    return base.kind == Base::Kind::checkpoint && base.version.steps == steps;
  });
}

void Journal::keep_newest_durable_bases(size_t count) {
  while (std::cmp_greater(std::ranges::count_if(bases_, &Base::is_durable), count)) {
    bases_.erase(std::ranges::find_if(bases_, &Base::is_durable));
  }
  forget_unneeded();
}

void Journal::keep_bases_in_memory(const std::set<uint64_t>& versions) {
  std::erase_if(bases_, [&](const Base& base) {
    return !base.is_durable() && !versions.contains(base.version.id);
  });
  forget_unneeded();
}

void Journal::drop_all_bases() {
  bases_.clear();
  forget_unneeded();
}

void Journal::forget_loader() {
  for (Base& base : bases_) {
    if (base.position + 1 != fit_end_) continue;
    if (base.version.steps == std::get<FitSteps>(at(base.position)).last) ++base.position;
  }
  forget_before(fit_end_);
}

void Journal::forget_unneeded() {
  forget_before(bases_.empty() ? end()
                               : std::ranges::min_element(bases_, {}, &Base::position)->position);
}

void Journal::forget_before(Position position) {
  std::erase_if(bases_, [position](const Base& base) { return base.position < position; });
  for (; first_ < position; ++first_) {
    bytes_ -= entries_.front().bytes;
    entries_.pop_front();
  }
}

}  // namespace troupe::pipeline
