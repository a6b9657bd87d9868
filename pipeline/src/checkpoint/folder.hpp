#pragma once

//     checkpoints/step-00000040/manifest.json
//                              /tensors.bin
//                /step-00000060.part/          being written or removed; nothing reads it
//
// A checkpoint gets its name in one rename, after both its files are synced.

#include <filesystem>
#include <memory>
#include <vector>

#include "checkpoint/download.hpp"
#include "checkpoint/manifest.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe::pipeline {

/// A checkpoint whose every byte has been checked.
struct Checkpoint {
  std::filesystem::path path;
  CheckpointManifest manifest;
  State state;
};

/// The folder of one run's checkpoints, locked against other runs for as long as this lasts.
class CheckpointFolder {
 public:
  /// Makes the folder, and removes what an earlier run left unfinished.
  explicit CheckpointFolder(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path path_of(int64_t steps) const;
  /// The checkpoints that are there, whole or not, the newest first.
  std::vector<int64_t> list() const;
  /// The room that is free, and that the checkpoints take up.
  int64_t room() const;

  /// Throws `LaterFormat`, or an `Error` that says what is damaged.
  Checkpoint open(int64_t steps) const;
  /// Adds the download's items to `manifest`. If it throws, the folder is as it was.
  void write(CheckpointManifest manifest, Download& download) const;
  void remove_all_but(const std::vector<int64_t>& kept) const;

 private:
  std::filesystem::path path_;
  Descriptor lock_;
};

}  // namespace troupe::pipeline
