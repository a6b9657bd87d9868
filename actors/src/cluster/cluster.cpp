#include "troupe/actors/cluster.hpp"

#include <algorithm>

#include <sched.h>

#include "cluster/node_process.hpp"
#include "cluster/redial.hpp"
#include "net/credentials.hpp"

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
  cpu_set_t cores;
  if (::sched_getaffinity(0, sizeof cores, &cores) != 0) return 1;
  return std::max(1, CPU_COUNT(&cores) / std::max(threads, 1));
}

struct Cluster::Place {
  Worker worker;
  std::unique_ptr<NodeProcess> process;  // For a local node.
  std::unique_ptr<Redial> redial;        // While any other is out of service.

  // A node that the driver reaches but its peers do not would come and go without a pause. So one
  // that is lost again soon after its return is on probation, for longer each time.
  int relapses = 0;
  std::optional<std::chrono::steady_clock::time_point> returned;
  std::chrono::steady_clock::time_point probation_end;
};

Cluster::Cluster(const ClusterOptions& options)
    : options_(options), places_(count_workers(options)) {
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
    } else {
      worker.node = node_->id();
      worker.name = "this process";
    }
    workers_.push_back(worker);
  }
}

// The calls use the node, which in turn is quicker to end while its peers still answer.
Cluster::~Cluster() {
  for (Place& place : places_) place.redial.reset();
}

void Cluster::join(Place& place) {
  Worker& worker = place.worker;
  if (place.process) worker.address = place.process->await_address();
  worker.node = node_->connect(worker.address);
  if (const auto same = std::ranges::find(workers_, worker.node, &Worker::node);
      same != workers_.end()) {
    throw InputError("{} and {} are one node", same->address, worker.address);
  }
  worker.name = fmt::format("node {}", worker.address);
  if (place.process) worker.name += fmt::format(" (process {})", place.process->pid());
}

int Cluster::size() const { return static_cast<int>(places_.size()); }

std::string Cluster::fate(NodeId node) const {
  for (const Place& place : places_) {
    if (place.worker.node == node && place.process) return place.process->fate();
  }
  return "";
}

void Cluster::replace(NodeId node) {
  const auto lost = std::ranges::find(workers_, node, &Worker::node);
  if (lost == workers_.end() || node == node_->id()) return;
  Place& place = places_[lost->place];
  workers_.erase(lost);
  if (place.worker.is_local) {
    restart(place);
    return;
  }
  const auto now = std::chrono::steady_clock::now();
  const auto patience = options_.node.patience;
  const bool is_relapse = place.returned && now - *place.returned < 6 * patience;
  place.relapses = is_relapse ? std::min(place.relapses + 1, 6) : 0;
  place.probation_end = now + patience * ((1 << place.relapses) - 1);
  place.redial = std::make_unique<Redial>(*node_, place.worker.address);
}

void Cluster::restart(Place& place) {
  constexpr int attempts = 5;
  for (int attempt = 1;; ++attempt) try {
      place.process.reset();
      place.process = std::make_unique<NodeProcess>(options_.node);
      join(place);
      enlist(place.worker);
      return;
    } catch (const NodeError&) {
      if (attempt == attempts) throw;
    }
}

std::vector<Cluster::Worker> Cluster::take_back(bool in_need) {
  const auto now = std::chrono::steady_clock::now();
  std::vector<Worker> returned;
  for (Place& place : places_) {
    const std::optional<NodeId> node = place.redial ? place.redial->answer() : std::nullopt;
    if (!node || (*node == place.worker.node && now < place.probation_end && !in_need)) continue;
    place.redial.reset();
    if (*node != place.worker.node) place.relapses = 0;
    place.worker.node = *node;
    place.returned = now;
    enlist(returned.emplace_back(place.worker));
  }
  return returned;
}

void Cluster::enlist(const Worker& worker) {
  workers_.insert(std::ranges::lower_bound(workers_, worker.place, {}, &Worker::place), worker);
}

}  // namespace troupe
