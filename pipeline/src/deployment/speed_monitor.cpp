#include "deployment/speed_monitor.hpp"

#include <algorithm>
#include <cmath>

namespace troupe::pipeline {
namespace {

constexpr double seconds_per_sample = 1;
constexpr double least_busy_seconds = 0.05;
constexpr size_t samples_per_change = 3;

/// Whether all stages stood still at once, as under Ctrl-Z, which inflates the tasks under way.
bool was_suspended(const std::vector<StageProfile>& step) {
  std::vector<double> ends;
  for (const StageProfile& stage : step) {
    ends.push_back(stage.begin);
    for (const Activity& activity : stage.activities) ends.push_back(activity.end);
  }
  std::ranges::sort(ends);
  const double longest = std::max(0.3, (ends.back() - ends.front()) / 3);
  const auto is_gap = [&](double before, double after) { return after - before > longest; };
  return ends.size() > 32 && std::ranges::adjacent_find(ends, is_gap) != ends.end();
}

std::vector<double> over_the_highest(std::vector<double> values) {
  const double highest = std::ranges::max(values);
  for (double& value : values) value /= highest;
  return values;
}

/// Whether some stage has gained or lost a quarter against some other.
bool differ(const std::vector<double>& speeds, const std::vector<double>& others) {
  std::vector<double> ratios(speeds.size());
  std::ranges::transform(speeds, others, ratios.begin(), std::divides());
  return std::ranges::max(ratios) > 1.25 * std::ranges::min(ratios);
}

}  // namespace

SpeedMonitor::SpeedMonitor(std::vector<double> work, std::vector<double> speeds)
    : work_(std::move(work)), speeds_(std::move(speeds)), busy_(work_.size()) {}

// The first step touches its memory for the first time. A very short step is mostly overhead, which
// the plan's costs leave out, so it would make equal nodes look unequal.
void SpeedMonitor::add(const std::vector<StageProfile>& step) {
  if (!std::exchange(is_warm_, true) || was_suspended(step)) return;
  if (std::ranges::max_element(step, {}, &StageProfile::busy)->busy < least_busy_seconds) return;
  for (size_t i = 0; i < step.size(); ++i) busy_[i] += step[i].busy;
  seconds_ += step.front().end - step.front().begin;
  if (seconds_ >= seconds_per_sample) end_sample();
}

void SpeedMonitor::end_sample() {
  // A stage with next to no work tells nothing about its node, and is taken to be as it was.
  const double least_telling = 0.02 * std::ranges::max(busy_);
  std::vector<double> speeds(work_.size());
  double scale = 0;
  for (size_t i = 0; i < speeds.size(); ++i) {
    if (work_[i] > 0 && busy_[i] > least_telling) speeds[i] = work_[i] / busy_[i];
    scale = std::max(scale, speeds[i] / speeds_[i]);
  }
  for (size_t i = 0; i < speeds.size(); ++i)
    speeds[i] = speeds[i] > 0 ? speeds[i] / scale : speeds_[i];
  std::ranges::fill(busy_, 0);
  seconds_ = 0;

  if (!differ(speeds, speeds_)) {
    samples_.clear();
    return;
  }
  samples_.push_back(over_the_highest(std::move(speeds)));
  if (samples_.size() < samples_per_change) return;
  std::vector<double> medians(work_.size());
  for (size_t i = 0; i < medians.size(); ++i) {
    std::vector<double> own;
    own.reserve(samples_.size());
    for (const std::vector<double>& sample : samples_) own.push_back(sample[i]);
    std::ranges::sort(own);
    medians[i] = own[own.size() / 2];
  }
  samples_.clear();
  if (differ(medians, speeds_)) change_ = speeds_ = over_the_highest(std::move(medians));
}

}  // namespace troupe::pipeline
