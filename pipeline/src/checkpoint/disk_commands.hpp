#pragma once

// What the driver asks of the disk. The disk carries these out in order, and answers each.

#include <exception>
#include <variant>
#include <vector>

#include "protocol/state.hpp"
#include "troupe/pipeline/data.hpp"

namespace troupe::pipeline {

struct BeginDraft {
  int64_t steps = 0;
  std::vector<StateItem> items;
  Facts loader;
  std::vector<StateItem> sourced;   ///< Frozen weights that it refers to, and does not hold.
  std::vector<std::string> shards;  ///< Empty files to make, which stages may write to.
};

/// A stage has written these of the draft's items to one of its shards. It comes before any append.
struct AddShard {
  std::string file;
  std::vector<size_t> items;
  std::vector<std::string> checksums;
};

/// The next elements of the draft's other items, which lie end to end.
struct AppendToDraft {
  Tensor elements;
};

/// Sync the draft and give it its name. Only then remove every other checkpoint but `previous`.
/// Does nothing if any part of the draft has failed.
struct PublishDraft {
  std::optional<int64_t> previous;
};

struct DiscardDraft {};

/// The answer to each of the five commands above.
struct Written {
  std::exception_ptr error;
};

/// Check every byte of a checkpoint, and list the items that it holds.
struct OpenCheckpoint {
  uint64_t id = 0;
  int64_t steps = 0;
};

/// Read one tensor of the open checkpoint.
struct ReadItem {
  uint64_t id = 0;
  size_t item = 0;
};

/// The answer to any command with an id: the field that it asked for, or an error.
struct ReadDone {
  uint64_t id = 0;
  std::exception_ptr error;
  std::vector<StateItem> items;
  Tensor tensor;
  Example batch;
  std::vector<FileSpan> spans;  ///< By item, unless the checkpoint is in a nameless file.
};

using DiskCommand = std::variant<BeginDraft, AddShard, AppendToDraft, PublishDraft, DiscardDraft,
                                 OpenCheckpoint, ReadItem>;

}  // namespace troupe::pipeline
