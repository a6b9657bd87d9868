#pragma once

#include <chrono>
#include <functional>
#include <stop_token>
#include <string>

#include "troupe/tensor/file.hpp"

namespace troupe::actors {

/// Bounds all the waits of one attempt to reach a node. They throw a `NodeError` that gives only
/// the cause, once the patience has run out or as soon as a stop is requested.
class Deadline {
 public:
  explicit Deadline(std::chrono::milliseconds patience, const std::stop_token& stop = {});

  /// Returns when `descriptor` has one of `poll`'s `events`, or has failed.
  void await(int descriptor, short events) const;
  std::chrono::steady_clock::time_point end() const { return end_; }

 private:
  std::chrono::milliseconds patience_;
  std::chrono::steady_clock::time_point end_;
  Descriptor stopped_;
  std::stop_callback<std::function<void()>> on_stop_;
};

/// A counter for waking a thread that waits for descriptors.
Descriptor new_eventfd();

/// The causes to report when a node stays silent, and when its dialler gives up.
std::string timeout_cause(std::chrono::milliseconds patience);
inline constexpr auto abandoned_cause = "the attempt was abandoned";

}  // namespace troupe::actors
