#include "transfer/collective.hpp"

#include "transfer/ring.hpp"
#include "troupe/tensor/backend.hpp"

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
    for (const Tensor& x : tensors) {
      if (x.numel() == 0) continue;
      const Tensor packed = x.contiguous();
      link->all_reduce(packed);
      if (!packed.is(x)) x.copy_(packed);
    }
  }

 private:
  GpuLinks* links_;
  Device device_;
};

}  // namespace

std::unique_ptr<Collective> make_collective(Exchange& exchange, const Job& job, int stage,
                                            GpuLinks& links) {
  std::vector<Address> members;
  std::set<std::string> gpus;
  for (const int replica : job.mesh.replicas_of(stage)) {
    members.push_back(job.ring_address(replica));
    gpus.insert(job.mesh.gpus[replica]);
  }
  const int rank = job.mesh.replica_of(stage);
  if (!gpus.contains("") && gpus.size() == members.size()) {
    return std::make_unique<GpuCollective>(exchange, members, rank, links, job.mesh.devices[stage]);
  }
  return std::make_unique<Ring>(exchange, members, rank);
}

}  // namespace troupe::pipeline
