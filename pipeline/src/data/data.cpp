#include "troupe/pipeline/data.hpp"

#include <algorithm>
#include <bit>
#include <functional>
#include <optional>

#include "troupe/tensor/checksum.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/indexing.hpp"
#include "troupe/tensor/random.hpp"

namespace troupe {
namespace {

/// Where `position` lands in the shuffle of [0, size) that `key` names. A Feistel network permutes
/// a range of an even number of bits, and is applied until the result is below `size`. So no list
/// of the samples is ever held.
int64_t shuffled(int64_t position, int64_t size, uint64_t key) {
  const auto half = std::max<uint64_t>((std::bit_width(static_cast<uint64_t>(size)) + 1) / 2, 2);
  const uint64_t mask = (uint64_t{1} << half) - 1;
  auto x = static_cast<uint64_t>(position);
  do {
    for (uint64_t round = 0; round < 8; ++round) {
      const uint64_t low = x & mask;
      x = low << half | ((x >> half ^ random_key({key, round, low})) & mask);
    }
  } while (x >= static_cast<uint64_t>(size));
  return static_cast<int64_t>(x);
}

template <class T>
Tensor tensor_of(const std::vector<Value>& column, const auto& read) {
  std::vector<T> numbers;
  numbers.reserve(column.size());
  for (const Value& value : column) numbers.push_back(static_cast<T>(std::invoke(read, value)));
  return tensor(numbers);
}

/// Combines the values that the samples have at `position` into one value for the batch.
Value stack_column(const std::vector<Value>& column, size_t position) {
  const auto all = [&](const auto& test) { return std::ranges::all_of(column, test); };
  if (all(&Value::is_split)) {
    Tensors rows;
    for (const Value& value : column) {
      const Shape& first = column.front().tensor().shape();
      if (value.tensor().shape() != first) {
        throw ShapeError(
            "collect: value {} is {} in one sample and {} in another; give the loader a collate "
            "function that pads them",
            position, first, value.tensor().shape());
      }
      rows.push_back(value.tensor().unsqueeze(0));
    }
    return cat(rows);
  }
  if (all(&Value::is_flag)) return tensor_of<uint8_t>(column, &Value::flag).to(DType::boolean);
  if (all(&Value::is_integer)) return tensor_of<int64_t>(column, &Value::integer);
  if (all(&Value::is_number)) return tensor_of<float>(column, &Value::real);
  if (all([&](const Value& value) { return value.is_same(column.front()); })) return column.front();
  throw TypeError(
      "collect: value {} differs between samples, and is not a tensor or a number in all; make it "
      "one, give the loader a collate function, or override collect",
      position);
}

Batch stack_samples(const std::vector<Batch>& samples) {
  if (samples.empty()) throw ShapeError("collect: there are no samples");
  const Batch& first = samples.front();
  std::vector<std::vector<Value>> columns(first.size());
  for (const Batch& sample : samples) {
    if (sample.size() != first.size()) {
      throw ShapeError("collect: one sample has {} values and another {}", first.size(),
                       sample.size());
    }
    for (size_t i = 0; i < sample.size(); ++i) columns[i].push_back(sample[i]);
  }
  Batch batch = first;
  for (size_t i = 0; i < batch.size(); ++i) batch[i] = stack_column(columns[i], i);
  const bool is_one_number = batch.size() == 1 && batch[0].is_tensor() && !first[0].is_tensor();
  return is_one_number ? Batch(batch[0].tensor()) : batch;
}

}  // namespace

Example default_collate(const std::vector<Example>& samples) {
  std::vector<Batch> inputs;
  std::vector<Batch> targets;
  for (const Example& sample : samples) {
    inputs.push_back(sample.input);
    targets.push_back(sample.target);
  }
  return {stack_samples(inputs), stack_samples(targets)};
}

Example Dataset::collect(const std::vector<int64_t>& indices) const {
  std::vector<Example> samples;
  samples.reserve(indices.size());
  for (const int64_t index : indices) samples.push_back(get(index));
  return default_collate(samples);
}

TensorDataset::TensorDataset(Tensor inputs, Tensor targets)
    : inputs_(std::move(inputs)), targets_(std::move(targets)) {
  if (inputs_.size(0) != targets_.size(0)) {
    throw ShapeError("the inputs {} and the targets {} differ in rows", inputs_.shape(),
                     targets_.shape());
  }
}

Loader::Loader(const Dataset& dataset, const LoaderOptions& options)
    : dataset_(&dataset),
      by_epoch_(dynamic_cast<const EpochDataset*>(&dataset)),
      options_(options) {
  if (options.batch < 1 || options.batch > dataset.size()) {
    throw InputError("{} samples do not make a batch of {}", dataset.size(), options.batch);
  }
}

std::vector<int64_t> Loader::indices(int64_t step) const {
  int64_t end = 0;
  if (step < 0 || step == INT64_MAX || __builtin_mul_overflow(step + 1, options_.batch, &end)) {
    throw InputError("a loader has no step {}", step);
  }
  const int64_t size = dataset_->size();
  std::vector<int64_t> indices;
  for (int64_t i = end - options_.batch; i < end; ++i) {
    const uint64_t key = random_key({options_.seed, static_cast<uint64_t>(i / size)});
    indices.push_back(options_.shuffle ? shuffled(i % size, size, key) : i % size);
  }
  return indices;
}

std::vector<Example> Loader::samples(int64_t step) const {
  const std::vector<int64_t> chosen = indices(step);
  std::vector<Example> samples;
  samples.reserve(chosen.size());
  for (int64_t position = step * options_.batch; const int64_t index : chosen) {
    const int64_t epoch = position++ / dataset_->size();
    samples.push_back(by_epoch_ != nullptr ? by_epoch_->get_in_epoch(index, epoch)
                                           : dataset_->get(index));
  }
  return samples;
}

Example Loader::batch(int64_t step) const {
  const UseRandomKey key(random_key(options_.seed, fmt::format("batch {}", step)));
  if (options_.collate) return options_.collate(samples(step));
  return by_epoch_ != nullptr ? default_collate(samples(step)) : dataset_->collect(indices(step));
}

Facts Loader::identity() const {
  Checksum checksum;
  const auto add = [&](const Example& example) {
    for (const Batch& side : {example.input, example.target}) {
      for (const Tensor& x : side.unpack()) checksum.add(x);
    }
  };
  // Stored checkpoints have the checksum of a plain dataset's batch under the caller's random key.
  std::optional<UseRandomKey> key;
  if (options_.collate || by_epoch_ != nullptr) key.emplace(options_.seed);
  const Example first = key ? batch(0) : dataset_->collect(indices(0));
  // A dealt batch depends on the number of microbatches, which a resumed run may change.
  if (first.input.is_dealt()) {
    std::ranges::for_each(samples(0), add);
  } else {
    add(first);
  }
  return {{"batch size", std::to_string(options_.batch)},
          {"data order", options_.shuffle ? fmt::format("seed {}", options_.seed) : "unshuffled"},
          {"data size", fmt::format("{} samples", dataset_->size())},
          {first.input.is_dealt() ? "first samples of data" : "first batch of data",
           "checksum " + checksum.text()}};
}

int64_t Loader::steps_for(int64_t epochs) const {
  int64_t samples = 0;
  if (epochs < 0 || __builtin_mul_overflow(epochs, dataset_->size(), &samples)) {
    throw InputError("cannot count the steps of {} epochs", epochs);
  }
  return samples / options_.batch + (samples % options_.batch > 0 ? 1 : 0);
}

}  // namespace troupe
