#pragma once

//     checkpoints/step-00000040/manifest.json
//                              /tensors.bin
//                              /tensors-1-9f3c02ab.bin   a shard that a stage has written itself
//                /step-00000060.part/          being written or removed; nothing reads it
//
// A checkpoint gets its name in one rename, after all its files are synced.

#include <filesystem>
#include <optional>
#include <set>
#include <vector>

#include "checkpoint/disk_commands.hpp"
#include "checkpoint/manifest.hpp"
#include "troupe/tensor/checksum.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe::pipeline {

/// A checkpoint whose every byte has been checked.
struct Checkpoint {
  std::filesystem::path path;
  CheckpointManifest manifest;
  std::vector<LazyTensor> tensors;  ///< By entry.
  std::vector<FileSpan> spans;      ///< Likewise.
};

/// The newest whole checkpoint in a folder that need not be locked.
std::optional<Checkpoint> newest_checkpoint(const std::filesystem::path& folder);

std::filesystem::path checkpoint_path(const std::filesystem::path& folder, int64_t steps);
/// Where that checkpoint is while it is being written.
std::filesystem::path draft_path(const std::filesystem::path& folder, int64_t steps);
PipeEvent damage_warning(const std::filesystem::path& folder, int64_t steps,
                         const std::string& cause);

/// Removes whatever is at a path when the scope ends.
struct RemovedAtEnd {
  explicit RemovedAtEnd(std::filesystem::path path) : path(std::move(path)) {}
  RemovedAtEnd(const RemovedAtEnd&) = delete;
  RemovedAtEnd& operator=(const RemovedAtEnd&) = delete;
  ~RemovedAtEnd() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }

  std::filesystem::path path;
};

/// The folder of one run's checkpoints, locked against other runs for as long as this lasts.
class CheckpointFolder {
 public:
  /// Makes the folder, and removes what an earlier run left unfinished.
  explicit CheckpointFolder(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path path_of(int64_t steps) const { return checkpoint_path(path_, steps); }
  /// The checkpoints that are there, whole or not, the newest first.
  std::vector<int64_t> list() const;
  /// The room that is free, and that the checkpoints take up.
  int64_t room() const;

  /// Throws `LaterFormat`, or an `Error` that says what is damaged.
  Checkpoint open(int64_t steps) const;
  /// Makes a rename in the folder durable.
  void sync() const;
  void remove_all_but(const std::vector<int64_t>& kept) const;

 private:
  std::filesystem::path path_;
  Descriptor lock_;
};

/// A checkpoint that is being written. Unless it is published, it leaves the folder as it was.
class CheckpointDraft {
 public:
  /// The manifest's entries still lack their checksums.
  CheckpointDraft(const CheckpointFolder& folder, CheckpointManifest manifest,
                  const std::vector<std::string>& shards);

  int64_t steps() const { return manifest_.steps; }
  void add(const AddShard& shard);
  /// The next elements of the present entry.
  void append(const Tensor& elements);
  void publish();

 private:
  void close_full_entries();

  const CheckpointFolder* folder_;
  CheckpointManifest manifest_;
  RemovedAtEnd draft_;
  std::optional<AtomicFile> tensors_;
  std::set<std::string> unused_shards_;
  size_t entry_ = 0;
  int64_t entry_bytes_ = 0;
  Checksum checksum_;
};

}  // namespace troupe::pipeline
