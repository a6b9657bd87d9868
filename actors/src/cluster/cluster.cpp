#include "troupe/actors/cluster.hpp"

#include <algorithm>
#include <mutex>

#include "cluster/node_process.hpp"
#include "net/credentials.hpp"
#include "troupe/tensor/cores.hpp"

namespace troupe {
namespace {

int count_workers(const ClusterOptions& options) {
  if (options.stages < 0 || options.threads < 0 || options.replicas < 1) {
    throw InputError("a cluster cannot have {} replicas of {} stages of {} threads",
                     options.replicas, options.stages, options.threads);
  }
  const auto nodes = static_cast<int>(options.nodes.size());
  const int workers = nodes > 0 ? nodes : default_stage_count(options.threads);
  const int stages = std::max(workers / options.replicas, 1);
  if (nodes == 0) return (options.stages > 0 ? options.stages : stages) * options.replicas;
  if (options.stages != 0 && options.stages != stages) {
    throw InputError("{} stages do not fit {} nodes; give --stages or --nodes, not both",
                     options.stages * options.replicas, nodes);
  }
  return nodes;
}

}  // namespace

int default_stage_count(int threads) {
  return std::max(1, available_cores() / std::max(threads, 1));
}

struct Cluster::Place {
  Worker worker;
  std::unique_ptr<NodeProcess> process;  // For a local node.
  mutable std::mutex mutex;
};

Cluster::Cluster(const ClusterOptions& options)
    : options_(options), places_(count_workers(options)) {
  if (options.nodes.empty() && options.threads == 0 && options.node.threads == 0) {
    options_.threads = std::max(1, available_cores() / size());
  }
  // A fault in them is reported once, and not by each process.
  Credentials::load(options.node.credentials);
  if (options.nodes.empty() && !options.in_process) {
    for (Place& place : places_) place.process = std::make_unique<NodeProcess>(options.node);
  }
  node_ = std::make_unique<Node>(options.node);

  std::map<std::string, int> on_host;
  for (int index = 0; Place & place : places_) {
    Worker& worker = place.worker;
    if (!options.nodes.empty()) worker.address = options.nodes[index];
    worker.place = index++;
    worker.place_on_host = on_host[worker.address.host]++;
    worker.is_local = options.nodes.empty();
    if (place.process || !worker.is_local) {
      join(place);
      const auto same = std::ranges::find(workers_, worker.node, &Worker::node);
      if (same != workers_.end()) {
        throw InputError("{} and {} are one node", same->address, worker.address);
      }
    } else {
      worker.node = node_->id();
      worker.name = "this process";
    }
    workers_.push_back(worker);
  }
}

Cluster::~Cluster() = default;

void Cluster::join(Place& place) {
  Worker& worker = place.worker;
  if (place.process) worker.address = place.process->await_address();
  worker.node = node_->connect(worker.address);
  worker.name = fmt::format("node {}", worker.address);
  if (place.process) worker.name += fmt::format(" (process {})", place.process->pid());
}

int Cluster::size() const { return static_cast<int>(places_.size()); }

std::vector<Cluster::Worker> Cluster::places() const {
  std::vector<Worker> all;
  for (const Place& place : places_) {
    const std::scoped_lock lock(place.mutex);
    all.push_back(place.worker);
  }
  return all;
}

void Cluster::set_in_service(const std::vector<Worker>& workers) {
  std::vector<Worker> latest = places();
  std::erase_if(latest, [&](const Worker& worker) {
    return !worker.is_local && std::ranges::count(workers, worker.place, &Worker::place) == 0;
  });
  // Element by element where it can, since a caller may hold a reference to a worker.
  workers_.assign(latest.begin(), latest.end());
}

std::string Cluster::fate(NodeId node) const {
  for (const Place& place : places_) {
    const std::scoped_lock lock(place.mutex);
    if (place.worker.node == node && place.process) return place.process->fate();
  }
  return "";
}

std::optional<Cluster::Worker> Cluster::reconnect(const Worker& lost,
                                                  const std::stop_token& stop) try {
  Place& place = places_.at(lost.place);
  const NodeId dialled = lost.is_local ? 0 : node_->connect(lost.address, stop);
  const std::scoped_lock lock(place.mutex);
  if (!lost.is_local) {
    place.worker.node = dialled;
  } else if (place.worker.node == lost.node) {  // Or else another pipe has restarted it already.
    place.process.reset();
    place.process = std::make_unique<NodeProcess>(options_.node);
    join(place);
  }
  return place.worker;
} catch (const std::exception&) {
  return std::nullopt;
}

}  // namespace troupe
