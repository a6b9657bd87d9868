#include "stage/stage_state.hpp"

#include "troupe/tensor/checksum.hpp"
#include "troupe/tensor/lazy_rows.hpp"

namespace troupe::pipeline {
namespace {

/// Undefined unless this node sees the very bytes that the driver does.
Tensor read_entry(const ReadFiles::Entry& entry) try {
  const auto file = std::make_shared<const InputFile>(entry.span.path);
  const Tensor value =
      lazy_rows(entry.item.shape, entry.item.dtype, file, entry.span.position).read();
  return Checksum().add(value).text() == entry.span.checksum ? value : Tensor();
} catch (const InputError&) {
  return {};
}

}  // namespace

StageState::StageState(const Job& job, StageWeights& weights, Device device)
    : job_(&job), weights_(&weights), device_(device) {}

void StageState::before_change(int tensor) {
  const auto entry = shared_.extract(tensor);
  if (const KeptPtr kept = entry ? entry.mapped().lock() : nullptr) kept->unshare();
}

void StageState::assign(const Assign& assign) {
  before_change(assign.tensor);
  assigned_.insert(assign.tensor);
  weights_->assign(assign.tensor, assign.value, assign.slot, assign.updates, assign.first_row);
}

std::vector<int> StageState::adopt(const Withdrawal& withdrawal) {
  std::vector<int> missing;
  for (const auto& [key, in_memory] : withdrawal.tensors) {
    const KeptPtr kept = in_memory ? in_memory : withdrawal.cache->read(key.origin);
    if (!kept) {
      missing.push_back(key.tensor);
    } else if (const std::optional<TensorValues> values = kept->share(); !values) {
      weights_->adopt(key.tensor, kept->copy());
    } else if (weights_->adopt(key.tensor, *values)) {
      shared_[key.tensor] = kept;
    } else {
      kept->give_back();
    }
  }
  return missing;
}

std::vector<int> StageState::read(const ReadFiles& request) {
  std::set<int> missing;
  for (const ReadFiles::Entry& entry : request.entries) {
    if (const Tensor value = read_entry(entry); value.defined()) {
      assign({entry.tensor, value, entry.item.slot, entry.item.updates});
    } else {
      missing.insert(entry.tensor);
    }
  }
  return {missing.begin(), missing.end()};
}

void StageState::label(Version version) {
  version_ = std::move(version);
  assigned_.clear();
}

void StageState::begin_step(uint64_t next_version) {
  for (const int tensor : weights_->tensors()) {
    if (!is_frozen(job_->inventory[tensor])) before_change(tensor);
  }
  version_.value().take_step(next_version, job_->inventory);
}

// One `KeptTensor` at most shares a tensor's memory, or `before_change` would miss the others.
Deposit StageState::lend(const std::vector<StateKey>& keys) {
  Deposit deposit{.run = job_->run, .version = version_};
  for (const StateKey& key : keys) {
    KeptPtr kept = shared_[key.tensor].lock();
    if (!kept) {
      TensorValues values = weights_->values(key.tensor);
      for (auto& [slot, x] : values.slots) x = device_.is_cpu() ? x : x.to_host(x.dtype());
      kept = std::make_shared<KeptTensor>(std::move(values), device_.is_cpu());
      if (device_.is_cpu()) shared_[key.tensor] = kept;
    }
    deposit.tensors.emplace_back(key, std::move(kept));
  }
  return deposit;
}

Deposit StageState::leave(int64_t host_bytes) {
  std::vector<StateKey> keys;
  for (const int tensor : version_ ? weights_->tensors() : std::vector<int>()) {
    const StateKey key = version_->key(tensor);
    if (key.origin != Version::from_seed && !assigned_.contains(tensor)) keys.push_back(key);
  }
  const auto fits = [&] {
    int64_t bytes = 0;
    for (const StateKey& key : keys) bytes += job_->inventory[key.tensor].state_bytes();
    return device_.is_cpu() || bytes <= host_bytes;
  };
  if (!fits()) {
    std::erase_if(keys,
                  [this](const StateKey& key) { return is_frozen(job_->inventory[key.tensor]); });
  }
  if (!fits()) keys.clear();
  Deposit deposit = lend(keys);
  for (const auto& [tensor, shared] : std::exchange(shared_, {})) {
    if (const KeptPtr kept = shared.lock()) kept->give_back();
  }
  return deposit;
}

}  // namespace troupe::pipeline
