#pragma once

// checkpoints/run.json ties a folder to the state that running nodes keep for its run. It has the
// form of a manifest without tensors, so it describes a run that has no checkpoint yet.

#include "checkpoint/folder.hpp"

namespace troupe::pipeline {

/// The key in a checkpoint's notes for `launcher_job`.
inline constexpr auto launcher_note = "launcher's job";

struct RunRecord {
  uint64_t run = 0;  ///< As in `Job`.
  CheckpointManifest manifest;
  int64_t starts = 0;  ///< The drivers that have built the run's stages.

  /// Nothing if the folder has none, or a damaged one.
  static std::optional<RunRecord> read(const std::filesystem::path& folder);
  void write(const std::filesystem::path& folder) const;
  static void remove(const std::filesystem::path& folder);

  /// Whether the run that `now` describes may go on from this run's state. Notes, which hold
  /// settings such as the learning rate, may have changed only from those that `inherited` gave.
  bool leads_to(const CheckpointManifest& now, const std::optional<Facts>& inherited) const;
};

}  // namespace troupe::pipeline
