#pragma once

#include <atomic>
#include <list>
#include <mutex>
#include <thread>

#include "troupe/actors/address.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe::test {

/// A cable on loopback: what connects to its address reaches `target`.
class Relay {
 public:
  explicit Relay(HostPort target);

  const HostPort& address() const { return address_; }

  /// While it is cut, nothing passes, not even the news that one end has closed. All of it arrives
  /// once it is mended, as TCP would have it.
  void cut() { is_cut_ = true; }
  void mend() { is_cut_ = false; }

  /// From now on, at most that many bytes pass from the dialler to the target per millisecond.
  void throttle_upload(size_t bytes) { upload_bytes_ = bytes; }

  enum class End : uint8_t { dialler, target };
  /// Closes that end of each present connection, and never tells the other.
  void close_only(End end);

 private:
  struct Pair {
    Descriptor dialler, target;
  };

  void carry();

  HostPort target_;
  Descriptor listener_;
  HostPort address_;
  std::atomic<bool> is_cut_ = false;
  std::atomic<size_t> upload_bytes_ = SIZE_MAX;
  std::mutex mutex_;
  std::list<Pair> pairs_;
  std::list<Descriptor> stranded_;
  std::jthread thread_;
};

}  // namespace troupe::test
