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

void GpuLinks::run_watched(uint64_t epoch, const Watchdog::Exchange& exchange,
                           const std::function<void()>& issue) {
  watchdog_.add(epoch, exchange);
  try {
    issue();
  } catch (const Error&) {
    // A lost link leads to a recovery, where any other error fails the step.
    check_transports(epoch);
    throw;
  }
  exchange.done.complete_at(current_stream(device_)->queue()->mark());
}

void GpuLinks::check(uint64_t epoch, double now) {
  check_transports(epoch);
  if (const auto stall = watchdog_.find_stall(now)) on_lost_(epoch, *stall);
}

void GpuLinks::check_transports(uint64_t epoch) const {
  const std::scoped_lock lock(mutex_);
  for (const auto& [peer, link] : by_peer_) {
    try {
      link->check();
    } catch (const Error& error) {
      on_lost_(epoch, {peer, error.what()});
    }
  }
}

void GpuLinks::abort_before(uint64_t epoch) {
  watchdog_.forget_before(epoch);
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
