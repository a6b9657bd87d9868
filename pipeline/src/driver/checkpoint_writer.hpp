#pragma once

#include <map>
#include <set>

#include "events/events.hpp"

namespace troupe::pipeline {

/// Moves the first replica's state to the disk, a few chunks at a time, while training goes on.
///
///     idle ─▶ capturing ─▶ (sharding) ─▶ downloading ─▶ publishing ─▶ idle
///                 └────────────┴──────────────┴────────▶ discarding ───┘
///
/// Running nodes that see the folder write shards of their own, and the driver downloads the rest.
/// The stages copy nothing, so a checkpoint costs them no memory. Instead the next update waits
/// until the tensors that it changes have been read. Frozen weights are read last.
class CheckpointWriter {
 public:
  struct Result {
    bool is_published = false;
    std::exception_ptr error;  ///< The disk's. Without it, the checkpoint was cancelled.
    double seconds = 0;
  };

  /// `folder` is empty for a nameless file.
  CheckpointWriter(Outbox& out, std::filesystem::path folder)
      : out_(&out), folder_(std::move(folder)) {}

  /// `job` must last until the checkpoint ends or is cancelled. The `sourced` weights are not read.
  void begin(const Job& job, BeginDraft draft, std::set<std::string> sourced,
             std::optional<int64_t> previous);
  /// Gives up, unless every chunk has already arrived.
  void cancel();

  void receive(const Captured& captured);
  void receive(const ShardWritten& reply);
  void receive(Chunk chunk);
  void receive(const Written& written);

  bool is_idle() const { return state_ == State::idle; }
  bool is_reading() const { return state_ > State::idle && state_ <= State::downloading; }
  /// Whether a step would change a tensor that has not been read yet.
  bool holds_back_update() const;
  /// Once, after each checkpoint.
  std::optional<Result> take_result() { return std::exchange(result_, {}); }

 private:
  enum class State : uint8_t { idle, capturing, sharding, downloading, publishing, discarding };

  /// Where one of the draft's items is.
  struct Source {
    int stage = 0;
    size_t index = 0;  // In that stage's listing.
    StateItem item;
    bool is_frozen = false;
  };

  struct Shard {
    AddShard contents;
    std::optional<ShardWritten::Result> result;
  };

  void list_items();
  void offer_shards();
  void download();
  void pump();
  void write(DiskCommand command);

  Outbox* out_;
  std::filesystem::path folder_;
  State state_ = State::idle;
  const Job* job_ = nullptr;
  uint64_t snapshot_ = 0;
  BeginDraft draft_;
  std::set<std::string> sourced_;
  std::optional<int64_t> previous_;
  double begun_ = 0;
  std::exception_ptr error_;
  std::optional<Result> result_;

  std::vector<Captured> listings_;
  std::vector<Source> sources_;  // By item.
  std::vector<Shard> shards_;    // By stage.
  bool are_shards_offered_ = false;
  std::vector<std::pair<int, ReadChunk>> chunks_;  // With their stages, in the file's order.
  size_t unfrozen_ = 0;                            // How many are not frozen.
  size_t asked_ = 0, appended_ = 0;
  std::map<size_t, Tensor> early_;  // Chunks that have overtaken another stage's.
  size_t unanswered_ = 0;           // By the disk.
};

}  // namespace troupe::pipeline
