#pragma once

#include <filesystem>
#include <map>

#include "store/kept_tensor.hpp"

namespace troupe::pipeline {

/// Frozen weights on a node's disk, one file each, named by their origins. Those that were used
/// longest ago make room for new ones. Several processes may share the folder, and any thread may
/// call it. A disk that fails only makes it miss.
class WeightCache {
 public:
  /// An empty `folder` is the user's own. It is made at the first write.
  WeightCache(const std::filesystem::path& folder, int64_t most_bytes);

  bool contains(uint64_t origin) const;
  /// Null if it is not there, or is damaged, in which case it is removed.
  KeptPtr read(uint64_t origin) const;

  /// The cache has the weight from now on. Returns whether `write` must follow, to put it on disk.
  bool add(uint64_t origin, KeptPtr weight);
  void write(uint64_t origin);

 private:
  std::filesystem::path path_of(uint64_t origin) const;
  KeptPtr unwritten(uint64_t origin) const;
  bool make_room(int64_t bytes) const;

  std::filesystem::path folder_;
  int64_t most_bytes_;
  mutable std::mutex mutex_;
  std::map<uint64_t, KeptPtr> unwritten_;
};

}  // namespace troupe::pipeline
