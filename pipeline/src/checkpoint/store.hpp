#pragma once

#include <functional>
#include <optional>

#include "checkpoint/disk_commands.hpp"
#include "checkpoint/folder.hpp"
#include "protocol/job.hpp"

namespace troupe::pipeline {

/// A run's checkpoints on the driver's disk.
///
/// A pipe without a folder writes a checkpoint only to move its stages. That one goes to the
/// temporary folder, and has no name from the moment that it is whole.
class CheckpointStore {
 public:
  /// Deals with earlier checkpoints as the options say, and checks that there is room for more.
  CheckpointStore(const CheckpointOptions& options, const Job& job, Rounding rounding);

  /// The step of the newest whole checkpoint, if there is any. Throws unless it is of this same
  /// run.
  std::optional<int64_t> resume(const Inventory& inventory,
                                const std::function<void(const PipeEvent&)>& warn);
  /// If `reads_on`, the loader must be that of the resumed checkpoint.
  void check_loader(const Facts& loader, bool reads_on);

  /// After `resume`, one thread at a time may call it. It never throws.
  std::variant<Written, ReadDone> perform(const DiskCommand& command);

 private:
  void expect_room(const Job& job, int64_t spare_bytes) const;
  void write(const DiskCommand& command);
  void publish_draft(std::optional<int64_t> spared);
  void end_draft();

  std::optional<RemovedAtEnd> scratch_;  // The temporary folder, while a draft is in it.
  std::optional<CheckpointFolder> folder_;
  CheckpointManifest blank_;  // All but the step, the loader and the tensors.
  std::optional<CheckpointDraft> draft_;
  std::optional<Checkpoint> open_;
  bool is_just_checked_ = false;  // `resume` has opened it.
  std::filesystem::path resumed_path_;
  Facts resumed_loader_;
};

}  // namespace troupe::pipeline
