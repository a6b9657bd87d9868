#include "transfer/collective.hpp"

#include "transfer/ring.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/elementwise.hpp"

namespace troupe::pipeline {
namespace {

/// Sums over a communicator. Values that are not on the GPUs still go round the ring.
class GpuCollective final : public Ring {
 public:
  GpuCollective(Exchange& exchange, std::vector<Address> members, int rank, GpuLinks& links,
                Device device)
      : Ring(exchange, std::move(members), rank), links_(&links), device_(device) {}

  void all_reduce(uint64_t epoch, const Tensors& tensors) override {
    std::shared_ptr<Communicator> link = links_->find(GpuLinks::replicas);
    if (!link) {
      const Parcel id{rank() == 0 ? backend(device_).communicator_id() : ""};
      link = links_->open_replicas(epoch, all_gather(epoch, id).front().body, rank(), size());
    }
    Tensors flat;
    flat.reserve(tensors.size());
    for (const Tensor& x : tensors) flat.push_back(x.detach().contiguous().view({x.numel()}));
    sum_own_parts(*link, flat);
    share_sums(*link, flat);
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (flat[i].storage() != tensors[i].storage())
        tensors[i].detach().copy_(flat[i].view(tensors[i].shape()));
    }
  }

 private:
  /// The parts of `flat` that `owner` sums, leaving out the empty ones.
  Tensors parts_of(const Tensors& flat, int owner) const {
    Tensors parts = nth_parts(flat, owner);
    std::erase_if(parts, [](const Tensor& part) { return part.numel() == 0; });
    return parts;
  }

  // The terms add in the ring's order, from the owner onward, so the bits are the ring's.
  void sum_own_parts(Communicator& link, const Tensors& flat) const {
    const Tensors own = parts_of(flat, rank());
    Tensors terms;
    terms.reserve(own.size());
    for (const Tensor& part : own) terms.push_back(empty_like(part));
    for (int step = 1; step < size(); ++step) {
      const int to = (rank() + size() - step) % size();
      const Tensors theirs = parts_of(flat, to);
      link.group([&] {
        for (const Tensor& part : theirs) link.send(part, to);
        for (const Tensor& term : terms) link.receive(term, (rank() + step) % size());
      });
      for (size_t i = 0; i < own.size(); ++i) own[i] += terms[i];
    }
  }

  void share_sums(Communicator& link, const Tensors& flat) const {
    link.group([&] {
      for (int peer = 0; peer < size(); ++peer) {
        if (peer == rank()) continue;
        for (const Tensor& sum : parts_of(flat, rank())) link.send(sum, peer);
        for (const Tensor& sum : parts_of(flat, peer)) link.receive(sum, peer);
      }
    });
  }

  GpuLinks* links_;
  Device device_;
};

}  // namespace

std::unique_ptr<Collective> make_collective(Exchange& exchange, const Job& job, int stage,
                                            GpuLinks& links) {
  std::vector<Address> members;
  const std::vector<int> replicas = job.mesh.replicas_of(stage);
  bool are_linked = job.mesh.devices[stage].is_cuda();
  for (const int replica : replicas) {
    members.push_back(job.ring_address(replica));
    for (const int other : replicas)
      are_linked &= replica == other || job.mesh.links_gpus(replica, other);
  }
  const int rank = job.mesh.replica_of(stage);
  if (are_linked) {
    return std::make_unique<GpuCollective>(exchange, members, rank, links, job.mesh.devices[stage]);
  }
  return std::make_unique<Ring>(exchange, members, rank);
}

}  // namespace troupe::pipeline
