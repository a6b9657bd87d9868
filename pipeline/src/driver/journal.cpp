#include "driver/journal.hpp"

#include <cmath>
#include <numbers>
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

double RateCurve::operator()(int64_t step) const {
  if (step <= warmup) return peak * static_cast<double>(step) / static_cast<double>(warmup);
  if (step >= steps) return floor;
  const double progress = static_cast<double>(step - warmup) / static_cast<double>(steps - warmup);
  return floor + (peak - floor) * (1 + std::cos(std::numbers::pi * progress)) / 2;
}

Effect effect_of(const Operation& operation) {
  if (const auto* run = std::get_if<RunBatch>(&operation)) {
    if (run->kind.ends_step) return Effect::step;
    return run->kind.training ? Effect::gradients : Effect::none;
  }
  if (holds<TakeStep, FitSteps>(operation)) return Effect::step;
  if (holds<RunBackward, DropForward>(operation)) return Effect::gradients;
  return holds<LoadState>(operation) ? Effect::weights : Effect::none;
}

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

void Journal::add_base(int64_t base, Position position) {
  if (position >= first_) bases_[base] = position;
}

void Journal::keep_bases(size_t count) {
  while (bases_.size() > count) bases_.erase(bases_.begin());
  forget_before(bases_.empty() ? end() : bases_.begin()->second);
}

void Journal::forget_before(Position position) {
  std::erase_if(bases_, [position](const auto& base) { return base.second < position; });
  for (; first_ < position; ++first_) {
    bytes_ -= entries_.front().bytes;
    entries_.pop_front();
  }
}

}  // namespace troupe::pipeline
