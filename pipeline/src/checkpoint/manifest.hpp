#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "protocol/state.hpp"
#include "troupe/pipeline/recovery.hpp"

namespace troupe::pipeline {

/// A manifest is in a format that only a later Troupe reads. It is not damaged.
class LaterFormat : public InputError {
 public:
  using InputError::InputError;
};

/// What a checkpoint holds. In each of its files, tensors lie end to end in the order of `entries`.
struct CheckpointManifest {
  static constexpr int version = 2;
  static constexpr int64_t max_bytes = 64 << 20;

  struct Entry {
    StateItem item;
    std::string checksum;
    std::string shard;  ///< The name of its file, unless that is tensors.bin.
  };

  int64_t steps = 0;
  Facts identity;
  Facts loader;  ///< Of the `fit` that was running, if any. With `steps`, the data's position.
  Facts notes;
  Rounding rounding;
  std::vector<Entry> entries;
  /// Frozen weights that are not in the file, and where they are. Each has the model's type, and
  /// the checksum of its bytes as the source gives them.
  std::string source;
  std::vector<Entry> sourced;

  /// JSON, with a checksum of its own.
  std::string text() const;
  /// Throws `LaterFormat`, or an `Error` that says what is wrong with the text.
  static CheckpointManifest parse(std::string_view text);
};

/// The checksum that an entry for `tensor` would have.
std::string entry_checksum(const LazyTensor& tensor);

}  // namespace troupe::pipeline
