#pragma once

#include <set>

#include "events/events.hpp"

namespace troupe::pipeline {

/// Sends tensors from the driver to stages, out of the caller's weights or the open checkpoint. The
/// stages confirm now and then, so that the driver never holds much of the model.
class Upload {
 public:
  struct Item {
    StateItem item;
    int tensor = 0;
    std::vector<int> stages;
    std::optional<size_t> in_checkpoint;  ///< Its position there. Otherwise it is in the weights.
  };

  /// `job` must outlive it.
  Upload(Outbox& out, const Job& job, std::vector<Item> items,
         std::shared_ptr<const Weights> weights);

  void receive(const ReadDone& read);
  void receive(const Done& reply);

  /// Whether the stages have it all, or a read has failed.
  bool is_done() const { return is_done_; }
  const std::exception_ptr& error() const { return error_; }
  int64_t bytes() const { return bytes_; }

 private:
  void go_on();

  Outbox* out_;
  const Job* job_;
  std::vector<Item> items_;
  std::shared_ptr<const Weights> weights_;
  size_t next_ = 0;
  int64_t next_row_ = 0;
  uint64_t read_id_ = 0;
  std::set<int> unconfirmed_;  // Stages.
  int64_t bytes_ = 0, confirmed_bytes_ = 0;
  bool is_done_ = false;
  std::exception_ptr error_;
};

}  // namespace troupe::pipeline
