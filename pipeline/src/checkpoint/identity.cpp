#include "checkpoint/identity.hpp"

#include <map>

#include "troupe/pipeline/recovery.hpp"
#include "troupe/tensor/checksum.hpp"

namespace troupe::pipeline {
namespace {

std::string checksum_of(const Parcel& parcel) {
  Checksum checksum;
  checksum.add(parcel.body);
  for (const Tensor& tensor : parcel.tensors) checksum.add(tensor);
  return "checksum " + checksum.text();
}

}  // namespace

Facts identity_of(const Job& job, Facts given) {
  const ModelSpec& model = job.model;
  given.merge(model.identity.empty()
                  ? Facts{{"model", model.name}, {"model settings", checksum_of(model.settings)}}
                  : Facts(model.identity));
  given.insert({{"loss", job.loss},
                {"optimizer", job.groups.back().optimizer.type},
                {"seed", std::to_string(job.seed)}});
  return given;
}

void expect_same_facts(const std::filesystem::path& checkpoint, const Facts& then,
                       const Facts& now) {
  for (const auto& [name, value] : now) {
    const auto saved = then.find(name);
    if (saved == then.end() || saved->second == value) continue;
    throw ChangedRun("cannot resume from {}: '{}' has changed, from {} to {}", checkpoint.string(),
                     name, saved->second, value);
  }
}

void expect_same_tensors(const Checkpoint& checkpoint, const Inventory& inventory) {
  // Each side lists the other's tensors too, so that a missing one is a difference.
  static constexpr auto absent = "absent";
  Facts then;
  Facts now;
  const auto note = [](Facts& own, Facts& other, const std::string& name, const auto& tensor) {
    own[name] = fmt::format("{}{}", tensor.dtype, tensor.shape);
    other.try_emplace(name, absent);
  };
  for (const auto& [item, checksum, shard] : checkpoint.manifest.entries) {
    then.try_emplace(item.name, "only optimizer state");
    now.try_emplace(item.name, absent);
    if (item.slot.empty()) note(then, now, item.name, item);
  }
  for (const auto& [item, checksum, shard] : checkpoint.manifest.sourced)
    note(then, now, item.name, item);
  for (const TensorInfo& info : inventory) note(now, then, info.owner.name, info);
  expect_same_facts(checkpoint.path, then, now);
}

}  // namespace troupe::pipeline

void troupe::expect_same_run(const CheckpointOptions& options) {
  if (options.earlier != CheckpointOptions::Earlier::resume) return;
  if (const auto saved = peek_checkpoint(options.folder)) {
    pipeline::expect_same_facts(options.folder, saved->identity, options.identity);
  }
}
