#include "transfer/collective.hpp"

#include "transfer/ring.hpp"
#include "troupe/tensor/backend.hpp"
#include "troupe/tensor/creation.hpp"
#include "troupe/tensor/elementwise.hpp"

namespace troupe::pipeline {
namespace {

/// Calls `sum` with the tensors as contiguous vectors, which it changes in place.
void with_flat(const Tensors& tensors, const std::function<void(const Tensors&)>& sum) {
  Tensors flat;
  flat.reserve(tensors.size());
  for (const Tensor& x : tensors) flat.push_back(x.detach().contiguous().view({x.numel()}));
  sum(flat);
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (flat[i].storage() != tensors[i].storage())
      tensors[i].detach().copy_(flat[i].view(tensors[i].shape()));
  }
}

/// Sums among the GPUs of one process, where each member reads the others' tensors in place. The
/// terms add in the ring's order.
class PeerCollective final : public Ring {
 public:
  PeerCollective(Exchange& exchange, std::vector<Address> members, int rank, Device device)
      : Ring(exchange, std::move(members), rank), device_(device) {}

  void all_reduce(uint64_t epoch, const Tensors& tensors) override {
    with_flat(tensors, [&](const Tensors& flat) {
      const std::vector<Parcel> all = meet(epoch, flat);
      const Tensors own = nth_parts(flat, rank());
      for (int step = 1; step < size(); ++step) {
        const Tensors terms = nth_parts(all[(rank() + step) % size()].tensors, rank());
        for (size_t i = 0; i < own.size(); ++i) own[i] += terms[i].to(device_);
      }
      meet(epoch);
      for (int step = 1; step < size(); ++step) {
        const int owner = (rank() + step) % size();
        const Tensors sums = nth_parts(all[owner].tensors, owner);
        for (size_t i = 0; const Tensor& part : nth_parts(flat, owner)) part.copy_(sums[i++]);
      }
      meet(epoch);
    });
  }

 private:
  /// Waits until every member's GPU has done what it was given.
  std::vector<Parcel> meet(uint64_t epoch, Tensors shown = {}) {
    current_stream(device_)->synchronize();
    return all_gather(epoch, {.tensors = std::move(shown)});
  }

  Device device_;
};

/// Sums over a communicator. Values that are not on the GPUs still go round the ring.
class GpuCollective final : public Ring {
 public:
  GpuCollective(Exchange& exchange, std::vector<Address> members, int rank, GpuLinks& links,
                Device device, std::vector<int> stages)
      : Ring(exchange, std::move(members), rank),
        links_(&links),
        device_(device),
        peers_(std::move(stages)) {
    peers_.erase(peers_.begin() + rank);
  }

  bool uses_communicator() const override { return true; }

  void all_reduce(uint64_t epoch, const Tensors& tensors) override {
    Watchdog::Exchange watched{.peers = peers_, .ready = Event()};
    watched.ready->complete_at(current_stream(device_)->queue()->mark());
    for (const Tensor& x : tensors) watched.bytes += 2 * x.bytes();
    links_->run_watched(epoch, watched, [&] {
      std::shared_ptr<Communicator> link = links_->find(GpuLinks::replicas);
      if (!link) {
        const Parcel id{rank() == 0 ? backend(device_).communicator_id() : ""};
        link = links_->open_replicas(epoch, all_gather(epoch, id).front().body, rank(), size());
      }
      with_flat(tensors, [&](const Tensors& flat) {
        sum_own_parts(*link, flat);
        share_sums(*link, flat);
      });
    });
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
  std::vector<int> peers_;  // The other members' stages.
};

}  // namespace

std::unique_ptr<Collective> make_collective(Exchange& exchange, const Job& job, int stage,
                                            GpuLinks& links) {
  std::vector<Address> members;
  const std::vector<int> replicas = job.mesh.replicas_of(stage);
  const Mesh& mesh = job.mesh;
  bool are_linked = true;
  bool share_process = true;
  for (const int replica : replicas) {
    members.push_back(job.ring_address(replica));
    share_process &= mesh.devices[replica].is_cuda() && mesh.workers[replica].node == exchange.id();
    for (const int other : replicas)
      are_linked &= replica == other || mesh.links_gpus(replica, other);
  }
  const int rank = mesh.replica_of(stage);
  const Device device = mesh.devices[stage];
  if (share_process) return std::make_unique<PeerCollective>(exchange, members, rank, device);
  if (are_linked) {
    return std::make_unique<GpuCollective>(exchange, members, rank, links, device, replicas);
  }
  return std::make_unique<Ring>(exchange, members, rank);
}

}  // namespace troupe::pipeline
