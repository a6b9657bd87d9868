#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <memory>
#include <optional>

#include "checkpoint/folder.hpp"
#include "protocol/job.hpp"

namespace troupe::pipeline {

using Announce = std::function<void(const PipeEvent&)>;

/// Keeps a run's checkpoints: it says when one is due, writes it on a thread of its own, and finds
/// the newest whole one again.
class CheckpointManager {
 public:
  /// Deals with earlier checkpoints as the options say, and checks that there is room for more.
  CheckpointManager(const CheckpointOptions& options, const Job& job, Rounding rounding,
                    Announce announce);
  CheckpointManager(const CheckpointManager&) = delete;
  CheckpointManager& operator=(const CheckpointManager&) = delete;
  ~CheckpointManager() { cancel(); }

  /// The checkpoint that the run resumes, if any, once it is known to be of this same run.
  std::optional<Checkpoint> resume(const Inventory& inventory);
  /// For the checkpoints from now on. If `reads_on`, it must be the loader of the resumed one.
  void use_loader(Facts loader, bool reads_on);
  /// Announces damage, and then gives nothing. Try the newest first.
  std::optional<Checkpoint> open(int64_t steps);
  /// For messages: where the run could be resumed from.
  std::string refuge() const;

  bool is_due(int64_t steps) const;
  /// The one before must be finished.
  void begin(std::unique_ptr<Download> download);
  bool is_writing() const { return writing_.valid(); }
  /// Whether `finish` would no longer block, after waiting for that at most so long.
  bool is_done(std::chrono::milliseconds wait = {}) const;
  /// Returns the checkpoint's step, or throws what has ended the writing.
  int64_t finish();
  /// Ends the writing soon. It may still turn out whole.
  void cancel() const;

 private:
  using Clock = std::chrono::steady_clock;

  void expect_room(const Job& job, int64_t spare_bytes) const;

  CheckpointFolder folder_;
  int64_t every_;
  CheckpointManifest blank_;  // All but the step and the tensors.
  Announce announce_;
  std::optional<int64_t> newest_;  // Of those that are known to be whole.
  Facts resumed_loader_;

  Clock::time_point start_ = Clock::now();
  Clock::time_point last_begun_ = start_;
  Clock::duration last_took_{};
  std::unique_ptr<Download> download_;
  std::future<Clock::duration> writing_;
};

}  // namespace troupe::pipeline
