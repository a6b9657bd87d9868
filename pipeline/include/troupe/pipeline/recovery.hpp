#pragma once

// How a pipe outlives its nodes and its driver.

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "troupe/pipeline/model.hpp"
#include "troupe/tensor/error.hpp"
#include "troupe/tensor/weights.hpp"

namespace troupe {

/// A checkpoint is of another model or other data than the run that would resume it.
class ChangedRun : public InputError {
 public:
  using InputError::InputError;
};

/// A frozen weight that checkpoints refer to is gone from its source, or has other values there.
class ChangedSource : public ChangedRun {
 public:
  using ChangedRun::ChangedRun;
};

struct CheckpointOptions {
  /// What to do about checkpoints that are in the folder already. A run that
  /// `is_requeued_run` always resumes.
  enum class Earlier : uint8_t {
    refuse,     ///< Throw an `InputError`.
    resume,     ///< Go on from the newest whole one, or from the start if there is none.
    overwrite,  ///< Remove them.
  };

  /// On the driver's machine; nodes that see it too write their own shards there. Without it the
  /// run leaves no checkpoint.
  std::filesystem::path folder;
  /// In steps. 0 goes by the clock: a tenth of the time so far, from 10 seconds to 10 minutes.
  int64_t every = 0;
  Earlier earlier = Earlier::refuse;
  /// Resuming refuses, by its name, a fact whose value has changed. The pipe adds "model", "model
  /// settings", "loss", "optimizer" and "seed", unless they are given here.
  Facts identity;
  /// Free space to insist on before the first step, beyond what the checkpoints need.
  int64_t spare_bytes = 0;
  /// Kept with each checkpoint for `peek_checkpoint`, and not compared.
  Facts notes;
  /// Where `PipeOptions::weights` come from, such as a path. If it is not empty, checkpoints refer
  /// to the frozen ones among them by this name and a checksum, and do not hold them. A pipe that
  /// resumes must then be given the same weights, from this source or from any other.
  std::string source;
};

struct RecoveryOptions {
  /// How many recoveries one call may need before the pipe gives up; 0 for no recovery at all.
  int attempts = 5;
  /// The most that is kept of a caller's own batches, for replaying them. At this limit the pipe
  /// writes a checkpoint early. If it has no folder, it gives up being recoverable instead.
  int64_t replay_bytes = int64_t{256} << 20;
  /// How long to wait for nodes to return, when too few are left to hold the model.
  std::chrono::milliseconds wait_for_nodes = std::chrono::minutes(30);
  /// The most memory that one process may spend on backups, which are copies of the stages' state
  /// on other nodes; 0 for none. By default a node spends up to half of what it has to spare, and
  /// the driver no more than `driver_backup_bytes` gives.
  std::optional<int64_t> backup_bytes;
};

/// Something that a pipe has done or met on its own account.
struct PipeEvent {
  enum class Kind : uint8_t {
    checkpoint,  ///< A checkpoint is whole and on disk.
    resume,      ///< The pipe has started from a checkpoint.
    warning,     ///< Anything else to know: a damaged checkpoint, a node that is leaving, a wait.
    loss,        ///< A node or a link is lost.
    rollback,    ///< The stages are built again and hold the state after `step`. Replay is next.
    reunion,     ///< A node that was lost is at work again.
    join,        ///< A node that was added to the cluster is at work.
    move,        ///< Layers are about to change nodes, for this reason. A `rollback` follows.
    weights,     ///< Running nodes have their first weights. It says from where.
  };

  Kind kind = Kind::warning;
  int64_t step = 0;
  std::string text;  ///< One line for the user.
};

/// The settings that decide how a run's sums round. To get the same bits, resume with the same.
struct Rounding {
  int microbatches = 0;
  int replicas = 0;
  std::string precision;
  std::string device;  ///< "cpu", "cuda" or "mixed".
};

struct CheckpointSummary {
  int64_t steps = 0;
  Rounding rounding;
  Facts notes;
  Facts identity;
  std::string source;                ///< Empty if the checkpoint holds all its weights.
  std::vector<std::string> sourced;  ///< The frozen weights that it needs from there.
};

/// The newest checkpoint in `folder` whose manifest is whole, if there is one.
std::optional<CheckpointSummary> peek_checkpoint(const std::filesystem::path& folder);

/// Throws the `ChangedRun` that a pipe would for `options.identity`, without building one.
void expect_same_run(const CheckpointOptions& options);

/// The `notes` of the last run in `folder` that was on running nodes, even before its first
/// checkpoint. A run that is to go on from the state that those nodes keep needs the same.
Facts peek_run_notes(const std::filesystem::path& folder);

/// Whether Slurm or torchrun has started this job again, and `folder` has one of its checkpoints.
bool is_requeued_run(const std::filesystem::path& folder);

/// The parameters and buffers of the newest whole checkpoint in `folder`; empty if there is none.
/// Frozen weights that it only refers to are read from `source`, and reading one throws a
/// `ChangedSource` if it is missing there or differs.
Weights checkpoint_weights(const std::filesystem::path& folder, const Weights& source = {});

}  // namespace troupe
