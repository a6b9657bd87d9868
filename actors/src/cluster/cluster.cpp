#include "troupe/actors/cluster.hpp"

#include <algorithm>
#include <deque>
#include <future>
#include <list>
#include <mutex>

#include "cluster/node_process.hpp"
#include "cluster/nodes_file.hpp"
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
  if (options.stages != 0 && options.stages != stages && options.nodes_file.empty()) {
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
  bool is_listed = true;
  std::unique_ptr<NodeProcess> process;  // For a local node.
  mutable std::mutex mutex;              // For `worker` and `process`.
};

/// Places are only ever added, so a reference to one stays valid.
struct Cluster::Places {
  Place& add(const HostPort& address, bool is_local) {
    Place& place = all.emplace_back();
    place.worker = {.address = address,
                    .name = fmt::format("node {}", address),
                    .is_local = is_local,
                    .place = static_cast<int>(all.size()) - 1,
                    .place_on_host = on_host[address.host]++};
    return place;
  }

  std::vector<Worker> workers(bool only_listed) const {
    std::vector<Worker> workers;
    for (const Place& place : all) {
      const std::scoped_lock lock(place.mutex);
      if (place.is_listed || !only_listed) workers.push_back(place.worker);
    }
    return workers;
  }

  void notify(const std::string& problem = "") const {
    for (const Listener& listener : listeners) listener(workers(true), problem);
  }

  mutable std::mutex mutex;
  std::deque<Place> all;
  std::map<std::string, int> on_host;
  std::list<Listener> listeners;
  std::jthread file_watcher;
};

Cluster::Cluster(const ClusterOptions& options)
    : options_(options), places_(std::make_unique<Places>()) {
  const std::filesystem::path& file = options.nodes_file;
  if (!file.empty()) options_.nodes = read_nodes_file(file);
  if (!file.empty() && options_.nodes.empty()) throw InputError("{} lists no node", file.string());
  const int count = count_workers(options_);
  // A fault in them is reported once, and not by each process.
  Credentials::load(options.node.credentials);
  for (int i = 0; i < count; ++i) {
    places_->add(options_.nodes.empty() ? HostPort() : options_.nodes[i], options_.nodes.empty());
  }
  options_.nodes.empty() ? start_local_nodes() : dial_nodes();
  if (file.empty()) return;
  places_->file_watcher = watch_nodes_file(
      file, options_.nodes,
      [this](const std::vector<HostPort>& nodes) {
        change_list([&](std::vector<HostPort>& list) { list = nodes; });
      },
      [places = places_.get()](const std::string& problem) {
        const std::scoped_lock lock(places->mutex);
        places->notify(problem);
      });
}

Cluster::~Cluster() { places_->file_watcher = {}; }

void Cluster::start_local_nodes() {
  if (options_.threads == 0 && options_.node.threads == 0) {
    options_.threads = std::max(1, available_cores() / size());
  }
  for (Place& place : places_->all) {
    if (!options_.in_process) place.process = std::make_unique<NodeProcess>(options_.node);
  }
  node_ = std::make_unique<Node>(options_.node);
  for (Place& place : places_->all) {
    if (place.process) {
      join(place);
    } else {
      place.worker.node = node_->id();
      place.worker.name = "this process";
    }
    workers_.push_back(place.worker);
  }
}

void Cluster::dial_nodes() {
  node_ = std::make_unique<Node>(options_.node);
  // A file may list many machines that are off, each of which takes the whole patience.
  const bool is_lenient = !options_.nodes_file.empty();
  const auto policy = is_lenient ? std::launch::async : std::launch::deferred;
  std::vector<std::future<void>> dials;
  for (Place& place : places_->all) dials.push_back(std::async(policy, [&] { join(place); }));

  std::exception_ptr first_failure;
  for (size_t i = 0; i < dials.size(); ++i) try {
      dials[i].get();
      const Worker& worker = places_->all[i].worker;
      const auto same = std::ranges::find(workers_, worker.node, &Worker::node);
      if (same != workers_.end()) {
        throw InputError("{} and {} are one node", same->address, worker.address);
      }
      workers_.push_back(worker);
    } catch (const NodeError&) {
      if (!is_lenient) throw;
      if (!first_failure) first_failure = std::current_exception();
    }
  if (workers_.empty()) std::rethrow_exception(first_failure);
}

void Cluster::join(Place& place) {
  Worker& worker = place.worker;
  if (place.process) worker.address = place.process->await_address();
  worker.node = node_->connect(worker.address);
  if (!place.process) return;
  worker.name = fmt::format("node {} (process {})", worker.address, place.process->pid());
}

void Cluster::add_node(const HostPort& address) {
  change_list([&](std::vector<HostPort>& list) { list.push_back(address); });
}

void Cluster::remove_node(const HostPort& address) {
  change_list([&](std::vector<HostPort>& list) {
    if (std::erase(list, address) == 0) throw InputError("the cluster has no node {}", address);
  });
}

void Cluster::change_list(const std::function<void(std::vector<HostPort>&)>& change) {
  if (options_.nodes.empty()) {
    throw InputError(
        "a cluster that starts its own nodes cannot gain or lose any; give it running nodes");
  }
  const std::scoped_lock lock(places_->mutex);
  std::vector<HostPort> list;
  for (const Worker& worker : places_->workers(true)) list.push_back(worker.address);
  change(list);
  for (Place& place : places_->all) place.is_listed = std::erase(list, place.worker.address) > 0;
  for (const HostPort& address : list) places_->add(address, false);
  places_->notify();
}

std::shared_ptr<void> Cluster::subscribe(Listener listener) {
  const std::scoped_lock lock(places_->mutex);
  listener(places_->workers(true), "");
  const auto entry = places_->listeners.insert(places_->listeners.end(), std::move(listener));
  return {nullptr, [places = places_.get(), entry](void*) {
            const std::scoped_lock lock(places->mutex);
            places->listeners.erase(entry);
          }};
}

int Cluster::size() const { return static_cast<int>(listed().size()); }

std::vector<Cluster::Worker> Cluster::places() const {
  const std::scoped_lock lock(places_->mutex);
  return places_->workers(false);
}

std::vector<Cluster::Worker> Cluster::listed() const {
  const std::scoped_lock lock(places_->mutex);
  return places_->workers(true);
}

void Cluster::set_in_service(const std::vector<Worker>& workers) {
  std::vector<Worker> latest = listed();
  std::erase_if(latest, [&](const Worker& worker) {
    return !worker.is_local && std::ranges::count(workers, worker.place, &Worker::place) == 0;
  });
  // Element by element where it can, since a caller may hold a reference to a worker.
  workers_.assign(latest.begin(), latest.end());
}

std::string Cluster::fate(NodeId node) const {
  const std::scoped_lock lock(places_->mutex);
  for (const Place& place : places_->all) {
    const std::scoped_lock place_lock(place.mutex);
    if (place.worker.node == node && place.process) return place.process->fate();
  }
  return "";
}

Cluster::Worker Cluster::reconnect(const Worker& lost, const std::stop_token& stop) {
  const NodeId dialled = lost.is_local ? 0 : node_->connect(lost.address, stop);
  std::unique_lock list_lock(places_->mutex);
  for (const Worker& other : lost.is_local ? std::vector<Worker>() : places_->workers(true)) {
    if (other.node != dialled || other.place == lost.place) continue;
    throw InputError("{} and {} are one node", other.address, lost.address);
  }
  Place& place = places_->all.at(lost.place);
  list_lock.unlock();

  const std::scoped_lock lock(place.mutex);
  if (!lost.is_local) {
    place.worker.node = dialled;
  } else if (place.worker.node == lost.node) {  // Or else another pipe has restarted it already.
    place.process.reset();
    place.process = std::make_unique<NodeProcess>(options_.node);
    join(place);
  }
  return place.worker;
}

}  // namespace troupe
