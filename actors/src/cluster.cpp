#include "troupe/actors/cluster.hpp"

#include <algorithm>

#include <sched.h>

#include "node_process.hpp"
#include "troupe/actors/credentials.hpp"

namespace troupe {

int default_stage_count(int threads) {
  cpu_set_t cores;
  if (::sched_getaffinity(0, sizeof cores, &cores) != 0) return 1;
  return std::max(1, CPU_COUNT(&cores) / std::max(threads, 1));
}

Cluster::Cluster(const ClusterOptions& options) : threads_(options.threads) {
  if (options.stages < 0 || options.threads < 0) {
    throw InputError("a cluster cannot have {} stages of {} threads", options.stages,
                     options.threads);
  }
  if (!options.nodes.empty() && options.stages != 0 &&
      options.stages != std::ssize(options.nodes)) {
    throw InputError("{} stages do not fit {} nodes; give --stages or --nodes, not both",
                     options.stages, options.nodes.size());
  }
  const int stages = options.stages > 0 ? options.stages : default_stage_count(options.threads);
  Credentials::load(
      options.node.credentials);  // A fault in them is reported once, not per process.

  if (options.nodes.empty() && !options.in_process) {
    for (int i = 0; i < stages; ++i)
      processes_.push_back(std::make_unique<NodeProcess>(options.node));
  }
  node_ = std::make_unique<Node>(options.node);

  for (const HostPort& address : options.nodes) join(address, nullptr);
  for (const auto& process : processes_) join(process->await_address(), process.get());
  if (workers_.empty())
    workers_.assign(stages, {.node = node_->id(), .name = "this process", .is_local = true});
}

Cluster::~Cluster() = default;

void Cluster::join(const HostPort& address, const NodeProcess* process) {
  const NodeId node = node_->connect(address);
  if (const auto same = std::ranges::find(workers_, node, &Worker::node); same != workers_.end()) {
    throw InputError(
        "{} and {} are one node, or two with the same process id, MAC addresses and "
        "root disk, by which CAF tells nodes apart",
        same->address, address);
  }
  std::string name = fmt::format("node {}", address);
  if (process != nullptr) name += fmt::format(" (process {})", process->pid());
  workers_.push_back({node, address, std::move(name), process != nullptr});
}

std::string Cluster::fate(size_t index) const {
  return index < processes_.size() ? processes_[index]->fate() : "";
}

}  // namespace troupe
