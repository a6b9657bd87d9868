#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "troupe/pipeline/batch.hpp"
#include "troupe/pipeline/recovery.hpp"

namespace troupe {

struct Example {
  Batch input;
  Batch target;
};

/// Makes one batch of samples, as PyTorch's `collate_fn` does: by padding them, for example. It may
/// give a `Batch::dealt`. It is called as a dataset is: one call at a time, but on any thread.
using Collate = std::function<Example(std::vector<Example> samples)>;

/// The samples with their tensors stacked. Integers make an i64 tensor, real numbers an f32 one,
/// and flags a boolean one. Anything else must be the same in all, or it is a `TypeError`.
Example default_collate(const std::vector<Example>& samples);

/// Samples by number. Only the driver reads them, one call at a time, but on any thread.
class Dataset {
 public:
  Dataset() = default;
  Dataset(const Dataset&) = delete;
  Dataset& operator=(const Dataset&) = delete;
  virtual ~Dataset() = default;

  virtual int64_t size() const = 0;
  /// One sample, without a batch dimension. The same index must always give the same sample.
  virtual Example get(int64_t index) const = 0;

  /// These samples as a batch, where no `Collate` is given; by default from `default_collate`.
  virtual Example collect(const std::vector<int64_t>& indices) const;
};

/// A dataset whose samples depend on the epoch, for a curriculum or for augmentation. A `Loader`
/// gives the epoch with each index, since a batch may span two epochs, and since a resumed or
/// replayed step must read what it read before. Anything else, such as evaluation, reads epoch 0.
class EpochDataset : public Dataset {
 public:
  /// Epochs count from 0. The same index and epoch must always give the same sample.
  virtual Example get_in_epoch(int64_t index, int64_t epoch) const = 0;

  Example get(int64_t index) const final { return get_in_epoch(index, 0); }
  /// An override would not learn the epoch, so give the loader a `Collate` instead.
  Example collect(const std::vector<int64_t>& indices) const final {
    return Dataset::collect(indices);
  }
};

/// The rows of two tensors.
class TensorDataset final : public Dataset {
 public:
  TensorDataset(Tensor inputs, Tensor targets);
  int64_t size() const override { return inputs_.size(0); }
  Example get(int64_t index) const override { return {inputs_[index], targets_[index]}; }

 private:
  Tensor inputs_;
  Tensor targets_;
};

struct LoaderOptions {
  int64_t batch = 32;
  bool shuffle = true;
  uint64_t seed = 0;
  Collate collate;  ///< In place of the dataset's `collect`.
};

/// Deals a dataset into batches, epoch after epoch; a batch may span two epochs. It has no state
/// but its options, so to resume is to ask for a later step. The dataset must outlive it.
class Loader {
 public:
  Loader(const Dataset& dataset, const LoaderOptions& options);
  Loader(const Dataset&& dataset, const LoaderOptions& options) = delete;

  /// The samples of a step, counting from 0.
  std::vector<int64_t> indices(int64_t step) const;
  /// Any random numbers that the dataset or `collate` draws for it follow from the seed and the
  /// step.
  Example batch(int64_t step) const;

  /// The steps that it takes to see every sample `epochs` times.
  int64_t steps_for(int64_t epochs) const;
  /// Its options, the dataset's size and a checksum of the first batch, for a checkpoint.
  Facts identity() const;

 private:
  std::vector<Example> samples(int64_t step) const;

  const Dataset* dataset_;
  const EpochDataset* by_epoch_;  // The same dataset, or null.
  LoaderOptions options_;
};

}  // namespace troupe
