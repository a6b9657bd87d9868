#include "stores.hpp"

namespace troupe::simulator {

Stores::Stores(World& world, int machines, Report report)
    : world_(&world), report_(std::move(report)), machines_(machines) {}

Stores::Store* Stores::store_of(int machine, uint64_t run) {
  auto& stores = machines_[machine].stores;
  return stores.contains(run) ? &stores.at(run) : nullptr;
}

void Stores::list(int machine, const pipeline::ListState& request) {
  Machine& own = machines_[machine];
  Store& store = own.stores[request.run];
  store.driver = request.driver;
  store.claimed = request.id;
  store.orphaning = 0;
  store.cacheable = {request.cacheable.begin(), request.cacheable.end()};
  std::erase_if(own.stores, [](const auto& other) { return other.second.orphaning != 0; });

  pipeline::StateListed listing{request.id, world_->id(machine)};
  for (auto& [key, entry] : store.tensors) {
    listing.in_memory.push_back(key);
    entry.second = 0;
  }
  for (const StateKey& key : request.cacheable) {
    if (own.cache.contains(key.origin)) listing.cached.push_back(key);
  }
  for (const auto& [id, version] : store.versions) {
    if (request.wants_versions) listing.versions.push_back(version);
  }
  const NodeId driver = request.driver.node;
  report_(machine, driver, std::move(listing));
  if (driver != world_->id(machine) && !world_->is_linked(machine, driver)) {
    orphan(machine, request.run);
  }
}

void Stores::release(int machine, const pipeline::ReleaseState& request) {
  const Store* store = store_of(machine, request.run);
  if (store == nullptr || store->driver.name != request.driver.name) return;
  if (request.keeps_state) {
    orphan(machine, request.run);
  } else {
    machines_[machine].stores.erase(request.run);
  }
}

void Stores::orphan(int machine, uint64_t run) {
  world_->after(machine, 900,
                [=, this, orphaning = store_of(machine, run)->orphaning = ++orphanings_] {
                  const Store* store = store_of(machine, run);
                  if (store != nullptr && store->orphaning == orphaning)
                    machines_[machine].stores.erase(run);
                });
}

void Stores::retain(int machine, const pipeline::RetainState& request) {
  Store* store = store_of(machine, request.run);
  if (store == nullptr) return;
  const std::set<StateKey> keys(request.keys.begin(), request.keys.end());
  std::erase_if(store->tensors, [&](const auto& entry) {
    return !keys.contains(entry.first) && entry.second.second < request.id;
  });
  std::erase_if(store->versions, [&](const auto& entry) {
    return std::ranges::count(request.versions, entry.first) == 0;
  });
}

void Stores::add(int machine, uint64_t run, const Tensors& tensors,
                 const std::optional<pipeline::Version>& version, uint64_t transfer) {
  Store* store = store_of(machine, run);
  if (store == nullptr) return;
  for (const auto& [key, parameter] : tensors) {
    if (seen_.try_emplace(key, parameter).first->second != parameter) {
      throw Violation("one key stands for two values of tensor {}", key.tensor);
    }
    store->tensors[key] = {parameter, transfer};
    if (store->cacheable.contains(key)) machines_[machine].cache.try_emplace(key.origin, parameter);
  }
  if (version) store->versions[version->id] = *version;
}

Stores::Tensors Stores::find(int machine, uint64_t run, const std::vector<StateKey>& keys) {
  const Store* store = store_of(machine, run);
  auto& cache = machines_[machine].cache;
  Tensors found;
  for (const StateKey& key : keys) {
    if (store != nullptr && store->tensors.contains(key)) {
      found[key] = store->tensors.at(key).first;
    } else if (cache.contains(key.origin) && cache.at(key.origin)) {
      found[key] = cache.at(key.origin).value();
    } else {
      cache.erase(key.origin);
    }
  }
  return found;
}

void Stores::send(int machine, const pipeline::SendState& request) {
  const auto go_on = [=, this](NodeId reached) {
    if (reached == request.to.node) {
      transfer(machine, request);
    } else {
      report_(machine, request.driver.node,
              pipeline::StateSent{.id = request.id, .failure = "there is no link"});
    }
  };
  if (world_->is_linked(machine, request.to.node)) {
    go_on(request.to.node);
  } else if (request.to.node == request.driver.node) {
    go_on(0);
  } else {
    world_->dial(machine, request.to.place, go_on);
  }
}

void Stores::transfer(int machine, const pipeline::SendState& request) {
  const Tensors tensors = find(machine, request.run, request.keys);
  tensors_sent += std::ssize(tensors);
  pipeline::StateSent result{request.id};
  std::ranges::copy_if(request.keys, std::back_inserter(result.missing),
                       [&](const StateKey& key) { return !tensors.contains(key); });
  const auto finish = [=, this](const std::string& failure) {
    pipeline::StateSent report = result;
    report.failure = failure;
    report_(machine, request.driver.node, report);
  };
  auto& sending = machines_[machine].sending;
  const auto entry = sending.emplace(request.to.node, std::bind_front(finish, "the link ended"));

  world_->send(machine, request.to.node, [=, this, &sending, sender = world_->id(machine)] {
    const int receiver = World::machine_of(request.to.node);
    const Store* store = store_of(receiver, request.run);
    const bool is_wanted = store != nullptr && store->driver.name == request.driver.name &&
                           request.id > store->claimed;
    if (is_wanted) add(receiver, request.run, tensors, {}, request.id);
    // This arrives only over the link that the transfer began on, so `entry` is still there.
    world_->send(receiver, sender, [=, &sending] {
      sending.erase(entry);
      finish(is_wanted ? "" : "the transfer was called off");
    });
  });
}

void Stores::lose(int machine, NodeId peer) {
  Machine& own = machines_[machine];
  while (auto transfer = own.sending.extract(peer)) transfer.mapped()();
  for (const auto& [run, store] : own.stores) {
    if (store.driver.node == peer && store.orphaning == 0) orphan(machine, run);
  }
}

void Stores::clear(int machine) {
  machines_[machine].stores.clear();
  machines_[machine].sending.clear();
}

void Stores::damage_cache(int machine) {
  for (auto& [origin, weight] : machines_[machine].cache) weight.reset();
}

std::vector<NodeId> Stores::drivers(int machine) const {
  std::vector<NodeId> drivers;
  for (const auto& [run, store] : machines_[machine].stores) {
    if (store.orphaning == 0) drivers.push_back(store.driver.node);
  }
  return drivers;
}

size_t Stores::tensors_on(int machine) const {
  size_t count = 0;
  for (const auto& [run, store] : machines_[machine].stores) count += store.tensors.size();
  return count;
}

}  // namespace troupe::simulator
