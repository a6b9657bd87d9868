// Dealing a batch's samples into microbatches.

#include <algorithm>
#include <numeric>

#include "troupe/lm/packed_batch.hpp"
#include "troupe/lm/samples.hpp"

namespace troupe::lm {

// Longest processing time first: the costliest remaining sample goes to the microbatch with the
// least cost so far.
std::vector<std::vector<size_t>> deal(const std::vector<double>& costs, int count) {
  if (count < 1) throw InputError("deal: {} microbatches; use at least 1", count);
  std::vector<size_t> order(costs.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t sample) { return std::pair(-costs[sample], sample); });

  struct Bin {
    double cost = 0;
    std::vector<size_t> samples;
  };
  std::vector<Bin> bins(std::min<size_t>(count, costs.size()));
  for (const size_t sample : order) {
    Bin& lightest = *std::ranges::min_element(
        bins, {}, [](const Bin& bin) { return std::pair(bin.cost, bin.samples.size()); });
    lightest.cost += costs[sample];
    lightest.samples.push_back(sample);
  }

  // Stages wait while the pipeline fills and drains, so the cheapest microbatches go first and
  // last.
  std::ranges::sort(bins, {}, [](const Bin& bin) { return std::pair(bin.cost, bin.samples[0]); });
  std::vector<std::vector<size_t>> microbatches(bins.size());
  for (size_t i = 0; i < bins.size(); ++i) {
    microbatches[i % 2 == 0 ? i / 2 : bins.size() - 1 - i / 2] = std::move(bins[i].samples);
  }
  return microbatches;
}

PackedSamples::PackedSamples(const Samples& samples, const ModelConfig& config, int microbatches,
                             int64_t most)
    : samples_(&samples),
      cost_(config),
      microbatches_(microbatches),
      size_(std::min(most, samples.size())) {}

int64_t PackedSamples::source(int64_t index) const {
  return size_ == samples_->size() ? index : index * samples_->size() / size_;
}

std::vector<std::vector<size_t>> PackedSamples::shares(const std::vector<int64_t>& indices) const {
  std::vector<double> costs;
  costs.reserve(indices.size());
  for (const int64_t index : indices) costs.push_back(cost_(samples_->work(source(index))));
  return deal(costs, microbatches_);
}

Example PackedSamples::collect_pairs(const std::vector<int64_t>& indices) const {
  std::vector<Batch> inputs;
  std::vector<Batch> targets;
  for (const std::vector<size_t>& share : shares(indices)) {
    std::vector<PreferencePair> pairs;
    pairs.reserve(share.size());
    for (const size_t position : share) pairs.push_back(samples_->pair(source(indices[position])));
    const auto [input, target] = pack_pairs(pairs, beta_);
    inputs.push_back(input);
    targets.push_back(target);
  }
  return {Batch::dealt(inputs), Batch::dealt(targets)};
}

Example PackedSamples::collect(const std::vector<int64_t>& indices) const {
  if (samples_->has_pairs()) return collect_pairs(indices);
  std::vector<Batch> microbatches;
  for (const std::vector<size_t>& share : shares(indices)) {
    std::vector<Example> samples;
    samples.reserve(share.size());
    for (const size_t position : share) samples.push_back(get(indices[position]));
    microbatches.push_back(PackedBatch::pack(samples).to_batch());
  }
  return {Batch::dealt(microbatches), {}};
}

Workload PackedSamples::work(const std::vector<int64_t>& indices) const {
  Workload sum;
  for (const int64_t index : indices) sum += samples_->work(source(index));
  return sum;
}

std::vector<Workload> PackedSamples::dealt_work(const std::vector<int64_t>& indices) const {
  std::vector<Workload> microbatches;
  for (const std::vector<size_t>& share : shares(indices)) {
    Workload& sum = microbatches.emplace_back();
    for (const size_t position : share) sum += samples_->work(source(indices[position]));
  }
  return microbatches;
}

}  // namespace troupe::lm
