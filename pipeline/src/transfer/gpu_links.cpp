#include "transfer/gpu_links.hpp"

#include <algorithm>
#include <thread>
#include <vector>

#include "troupe/tensor/backend.hpp"

namespace troupe::pipeline {

std::shared_ptr<Communicator> GpuLinks::find(int peer) const {
  const std::scoped_lock lock(mutex_);
  const auto found = by_peer_.find(peer);
  return found == by_peer_.end() ? nullptr : found->second;
}

std::shared_ptr<Communicator> GpuLinks::join(uint64_t epoch, int peer, const std::string& id,
                                             int rank, int ranks) {
  std::shared_ptr<Communicator> link;
  {
    const std::scoped_lock lock(mutex_);
    if (epoch < oldest_epoch_) throw Error("the pass was called off");
    by_peer_[peer] = link = backend(device_).communicator(id, rank, ranks);
  }
  link->join();
  return link;
}

void GpuLinks::abort_before(uint64_t epoch) {
  const std::scoped_lock lock(mutex_);
  oldest_epoch_ = std::max(oldest_epoch_, epoch);
  // All at once, since NCCL's abort may wait for a kernel that only another link's abort ends.
  std::vector<std::jthread> aborting;
  aborting.reserve(by_peer_.size());
  for (const auto& [peer, link] : std::exchange(by_peer_, {})) {
    aborting.emplace_back(&Communicator::abort, link);
  }
}

}  // namespace troupe::pipeline
