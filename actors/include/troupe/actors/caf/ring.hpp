#pragma once

// Troupe's own, and not part of the compatibility promise.

#include <atomic>
#include <cstdint>
#include <vector>

#include <caf/scoped_actor.hpp>

#include "troupe/actors/caf/exchange.hpp"

namespace troupe {

/// One member of a ring of actors, which sum or collect values among themselves. Each sends only to
/// the next, so its node must be linked to those of its two neighbours.
///
/// All members make the same calls in the same order, each from one thread at a time. A call blocks
/// until the others have made it too, or until its `epoch` is aborted, and then throws an `Error`.
class Ring {
 public:
  /// Call it before any node starts.
  static void register_messages();

  /// Enrolls this member as `members[rank]`.
  Ring(Exchange& exchange, std::vector<Address> members, int rank);

  /// Replaces each tensor by its sum over the members. The bits are the same for all of them, and
  /// do not depend on which tensors are summed in one call.
  void all_reduce(uint64_t epoch, const Tensors& tensors);

  /// Every member's value, by rank.
  template <class T>
  std::vector<T> all_gather(uint64_t epoch, const T& own) {
    std::vector<T> values(members_.size());
    Parcel parcel = encode(own);
    for (int back = 0; back < size(); ++back) {
      if (back > 0) parcel = pass_on(epoch, std::move(parcel));
      values[before(back)] = decode<T>(parcel);
    }
    return values;
  }

  /// Any thread may call it.
  void abort_before(uint64_t epoch);

 private:
  int size() const { return static_cast<int>(members_.size()); }
  /// The rank that is so many places before this one.
  int before(int places) const { return (rank_ + 2 * size() - places) % size(); }
  /// Sends to the next member, and returns what the one before has sent.
  Parcel pass_on(uint64_t epoch, Parcel parcel);

  Exchange* exchange_;
  std::vector<Address> members_;
  int rank_;
  caf::scoped_actor self_;
  std::atomic<uint64_t> oldest_epoch_ = 0;
};

}  // namespace troupe
