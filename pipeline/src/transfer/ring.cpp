#include "transfer/ring.hpp"

#include <optional>

namespace troupe::pipeline {
namespace {

struct RingShare {
  uint64_t epoch = 0;
  Parcel parcel;
  TROUPE_MESSAGE("ring.share", epoch, parcel.body, parcel.tensors)
};

struct RingAborted : LocalMessage {};

}  // namespace

void Ring::register_messages() { troupe::register_messages<RingShare>(); }

Ring::Ring(Exchange& exchange, std::vector<Address> members, int rank)
    : exchange_(&exchange), members_(std::move(members)), rank_(rank), self_(exchange.system()) {
  exchange.enroll(members_.at(rank).name, caf::actor_cast<caf::actor>(self_));
}

Tensors Ring::nth_parts(const Tensors& flat, int index) const {
  Tensors parts;
  parts.reserve(flat.size());
  for (const Tensor& x : flat) {
    parts.push_back(x.slice(0, x.numel() * index / size(), x.numel() * (index + 1) / size()));
  }
  return parts;
}

// Part i of a tensor sets out from member i, and each member on its way adds its own. Once whole,
// it goes round again to be copied. A member overwrites a part only after the sum that it went into
// has come back, so nothing changes while it is being sent.
void Ring::all_reduce(uint64_t epoch, const Tensors& tensors) {
  Tensors flat;
  flat.reserve(tensors.size());
  for (const Tensor& x : tensors) flat.push_back(x.to_host(x.dtype()).view({x.numel()}));

  Tensors travelling = nth_parts(flat, rank_);
  for (int hop = 1; hop < 2 * size() - 1; ++hop) {
    travelling = pass_on(epoch, {.tensors = std::move(travelling)}).tensors;
    const Tensors own = nth_parts(flat, before(hop));
    for (size_t i = 0; i < own.size(); ++i) {
      if (hop < size()) {
        own[i] += travelling.at(i);
      } else {
        own[i].copy_(travelling.at(i));
      }
      // The last member to get a sum may read it after this call has returned.
      if (hop < size()) travelling[i] = hop + 1 < size() ? own[i] : own[i].clone();
    }
  }

  for (size_t i = 0; i < tensors.size(); ++i) {
    if (flat[i].storage() == tensors[i].storage()) continue;
    tensors[i].detach().copy_(flat[i].view(tensors[i].shape()));
  }
}

std::vector<Parcel> Ring::all_gather(uint64_t epoch, Parcel own) {
  std::vector<Parcel> values(members_.size());
  values[rank_] = std::move(own);
  for (int back = 1; back < size(); ++back) {
    values[before(back)] = pass_on(epoch, values[before(back - 1)]);
  }
  return values;
}

Parcel Ring::pass_on(uint64_t epoch, Parcel parcel) {
  exchange_->send(members_[before(-1)], RingShare{epoch, std::move(parcel)});
  std::optional<Parcel> received;
  while (!received) {
    if (epoch < oldest_epoch_) throw Error("the exchange was called off");
    self_->receive(
        [&](RingShare& share) {
          if (share.epoch == epoch) received = std::move(share.parcel);
        },
        [](RingAborted) {});
  }
  return *std::move(received);
}

void Ring::abort_before(uint64_t epoch) {
  uint64_t oldest = oldest_epoch_;
  while (oldest < epoch && !oldest_epoch_.compare_exchange_weak(oldest, epoch)) {
  }
  caf::anon_send(caf::actor_cast<caf::actor>(self_), RingAborted{});
}

}  // namespace troupe::pipeline
