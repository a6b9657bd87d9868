#pragma once

#include <functional>
#include <optional>

#include "checkpoint/disk_commands.hpp"
#include "checkpoint/folder.hpp"
#include "checkpoint/run_record.hpp"
#include "checkpoint/scratch.hpp"
#include "checkpoint/source.hpp"
#include "protocol/job.hpp"

namespace troupe::pipeline {

/// A run's checkpoints on the driver's disk.
class CheckpointStore {
 public:
  /// Deals with earlier checkpoints as the options say, and checks that there is room for more.
  /// `job` and `source` must outlive it.
  CheckpointStore(const CheckpointOptions& options, const Job& job, WeightSource& source,
                  Rounding rounding);

  /// The step of the newest whole checkpoint, if there is any. Throws unless it is of this same
  /// run.
  std::optional<int64_t> resume(const std::function<void(const PipeEvent&)>& warn);
  /// Whether the options, or the launcher, ask to go on from what is there.
  bool resumes() const { return resumes_; }

  /// For a run on nodes that outlive the driver, once the source's frozen weights have their
  /// checksums. The id is that of the run that it continues, if there is one whose state the nodes
  /// may have kept, or else `fresh_id`.
  RunRecord identify_run(uint64_t fresh_id);
  /// Notes that run in the folder, once its stages are built.
  void record_start();
  /// The run goes on from that state. Returns the loader that it had.
  Facts attach();
  /// A loader that `has_steps_left` must be that of the resumed run.
  void check_loader(const Facts& loader, bool has_steps_left);

  /// After `resume`, one thread at a time may call it. It never throws.
  std::variant<Written, ReadDone> perform(const DiskCommand& command);

 private:
  void expect_room(int64_t spare_bytes) const;
  ReadDone open(const OpenCheckpoint& command);
  LazyTensor tensor(size_t item) const;
  void write(const DiskCommand& command);
  void write_scratch(const DiskCommand& command);

  const Job* job_;
  WeightSource* source_;
  std::optional<CheckpointFolder> folder_;
  CheckpointManifest common_manifest_;  // All but the step, the loader and the tensors.
  std::optional<CheckpointDraft> draft_;
  std::optional<Checkpoint> open_;
  bool is_just_checked_ = false;  // `resume` has opened it.
  std::optional<ScratchCheckpoint> scratch_draft_,
      scratch_;  // In place of those, without a folder.
  std::filesystem::path resumed_path_;
  Facts resumed_loader_;
  std::optional<Facts> resumed_notes_;
  bool resumes_ = false;
  std::optional<RunRecord> record_;
};

}  // namespace troupe::pipeline
