#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include <caf/scoped_actor.hpp>

#include "transfer/collective.hpp"

namespace troupe::pipeline {

/// A collective over a ring of actors. Each sends only to the next, so its node must be linked to
/// the nodes of its two neighbours.
class Ring : public Collective {
 public:
  /// Call it before any node starts.
  static void register_messages();

  /// Enrolls this member as `members[rank]`.
  Ring(Exchange& exchange, std::vector<Address> members, int rank);

  void all_reduce(uint64_t epoch, const Tensors& tensors) override;
  std::vector<Parcel> all_gather(uint64_t epoch, Parcel own) final;
  void abort_before(uint64_t epoch) final;

 protected:
  int size() const { return static_cast<int>(members_.size()); }
  int rank() const { return rank_; }

  /// Of each flat tensor, one of `size()` nearly equal parts.
  Tensors nth_parts(const Tensors& flat, int index) const;

 private:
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

}  // namespace troupe::pipeline
