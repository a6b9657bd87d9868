#include "troupe/actors/membership.hpp"

#include <algorithm>

namespace troupe {
namespace {

/// Finds a maximum clique by branch and bound. Some largest clique holds the best-linked node or a
/// node that is cut from it, so only those need trying. The first descent is the greedy answer, and
/// the budget bounds the search for a better one.
struct CliqueSearch {
  std::function<bool(int, int)> is_cut;
  std::vector<int> best;
  int budget = 2000;

  void extend(std::vector<int> clique, const std::vector<int>& candidates) {
    if (clique.size() + candidates.size() <= best.size() || (--budget < 0 && !best.empty())) return;
    std::vector<int> contested;
    std::vector<int> options;
    for (const int node : candidates) {
      std::vector<int> rivals{node};
      std::ranges::copy_if(candidates, std::back_inserter(rivals), std::bind_front(is_cut, node));
      (rivals.size() == 1 ? clique : contested).push_back(node);
      if (rivals.size() > 1 && (options.empty() || rivals.size() < options.size()))
        options = rivals;
    }
    if (options.empty()) best = clique;
    if (options.size() == 2) options.pop_back();  // A node's only rival cannot do better.
    for (const int node : options) {
      std::vector<int> rest = contested;
      std::erase_if(rest, [&](int other) { return other == node || is_cut(node, other); });
      clique.push_back(node);
      extend(clique, rest);
      clique.pop_back();
    }
  }
};

}  // namespace

Membership::Membership(Effects& out, const Workers& places, const Workers& in_service,
                       double patience)
    : out_(&out), patience_(patience) {
  for (const Cluster::Worker& worker : places) places_.push_back({worker});
  for (const Cluster::Worker& worker : in_service) {
    places_[worker.place].health = Health::up;
    places_[worker.place].in_service = places_[worker.place].has_served = true;
  }
}

void Membership::list(const Workers& places) {
  constexpr double longest_wait = 2;
  std::set<int> wanted;
  for (const Cluster::Worker& worker : places) {
    wanted.insert(worker.place);
    while (std::ssize(places_) <= worker.place) {
      places_.push_back(
          {.worker = {.place = static_cast<int>(places_.size())}, .is_listed = false});
    }
    Place& place = places_[worker.place];
    if (std::exchange(place.is_listed, true) || place.in_service) continue;
    if (place.health != Health::dialling) place = {.worker = worker, .order = place.order};
    newcomers_due_ = out_->wake_in(longest_wait);
  }
  for (Place& place : places_) place.is_listed = wanted.contains(place.worker.place);
}

std::optional<int> Membership::place_of(NodeId node) const {
  const auto found = std::ranges::find_if(places_, [node](const Place& place) {
    return place.worker.node == node && place.is_linked();
  });
  return found == places_.end() ? std::nullopt : std::optional(found->worker.place);
}

void Membership::lose(NodeId node) {
  for (Place& place : places_) {
    if (place.worker.node != node || !place.is_linked()) continue;
    withdraw(place);
    dial_later(place);
  }
}

void Membership::withdraw(Place& place) const {
  if (!std::exchange(place.in_service, false)) return;
  const bool is_relapse = place.returned && out_->time() - *place.returned < 6 * patience_;
  place.relapses = is_relapse ? std::min(place.relapses + 1, 6) : 0;
  place.probation_end = out_->time() + patience_ * ((1 << place.relapses) - 1);
}

void Membership::dial_later(Place& place) {
  place.health = Health::lost;
  place.probe = 0;
  place.is_probe_urgent = false;
  const bool is_urgent = place.worker.is_local && place.dials == 0;
  place.due = out_->wake_in(is_urgent ? 0 : std::min(0.1 * (1 << std::min(place.dials, 4)), 1.0));
}

std::optional<Cluster::Worker> Membership::mark_leaving(NodeId node) {
  for (Place& place : places_) {
    if (place.worker.node != node || !place.is_linked()) continue;
    if (std::exchange(place.health, Health::leaving) != Health::leaving) return place.worker;
  }
  return std::nullopt;
}

void Membership::suspect_links() {
  for (Place& place : places_) {
    if (!place.is_linked() || place.worker.is_local) continue;
    if (!place.is_listed && !place.in_service) continue;
    for (int i = place.worker.place + 1; i < std::ssize(places_); ++i) place.unreached.insert(i);
    place.is_probe_urgent = true;
    probe(place);
  }
}

void Membership::note_cut(NodeId one, NodeId other) {
  const std::optional<int> first = place_of(one);
  const std::optional<int> second = place_of(other);
  if (!first || !second || places_[*first].worker.is_local) return;
  const auto [earlier, later] = std::minmax(*first, *second);
  places_[earlier].unreached.insert(later);
  places_[earlier].due = out_->wake_in(patience_);
  cuts_.insert({earlier, later});
}

bool Membership::is_cut(NodeId node, const std::set<NodeId>& others) const {
  return std::ranges::any_of(cuts_, [&](const std::pair<int, int>& cut) {
    const NodeId one = places_[cut.first].worker.node;
    const NodeId other = places_[cut.second].worker.node;
    return (one == node && others.contains(other)) || (other == node && others.contains(one));
  });
}

// A node that has been away may be cut from its peers, or may have taken another driver's job.
std::optional<std::string> Membership::note_dial(int index,
                                                 const std::optional<Cluster::Worker>& answered,
                                                 const std::string& failure) {
  Place& place = places_.at(index);
  if (!answered) {
    dial_later(place);
    if (place.has_served || !place.is_listed || std::exchange(place.was_reported, true)) return {};
    return failure + "; the job goes on without that address, and keeps trying it";
  }
  if (answered->node != place.worker.node) {
    place = {.worker = *answered,
             .is_listed = place.is_listed,
             .has_stage = place.has_stage,
             .has_served = place.has_served,
             .order = place.order};
  }
  std::erase_if(cuts_, [&](const std::pair<int, int>& cut) {
    return cut.first == index || cut.second == index;
  });
  place.health = place.worker.is_local ? Health::up : Health::unchecked;
  if (place.worker.is_local) return {};
  for (int i = 0; i < std::ssize(places_); ++i) {
    if (i > index) place.unreached.insert(i);
    if (i < index) places_[i].unreached.insert(index);
    if (i <= index && places_[i].is_linked()) places_[i].due = out_->time();
  }
  return {};
}

void Membership::probe(Place& place) {
  Workers targets;
  place.probed.clear();
  for (const int peer : place.unreached) {
    const Place& other = places_[peer];
    if (!other.is_linked() || !(other.is_listed || other.in_service)) continue;
    targets.push_back(other.worker);
    place.probed.push_back(peer);
  }
  if (targets.empty() && place.health == Health::up && !place.is_probe_urgent) return;
  place.due = out_->wake_in(patience_);
  place.probe = out_->probe(place.worker, std::move(targets));
}

void Membership::note_probe(uint64_t id, const std::vector<NodeId>& reached, bool is_busy) {
  const auto place = std::ranges::find(places_, id, &Place::probe);
  if (place == places_.end()) return;
  place->probe = 0;
  place->is_probe_urgent = false;
  std::erase_if(place->unreached, [&](int peer) {
    return std::ranges::count(reached, places_[peer].worker.node) > 0;
  });
  for (const int peer : place->probed) {
    const std::pair link(place->worker.place, peer);
    if (place->unreached.contains(peer)) {
      cuts_.insert(link);
    } else {
      cuts_.erase(link);
    }
  }
  if (place->health == Health::unchecked && !is_busy) place->health = Health::up;
}

void Membership::poll() {
  for (Place& place : places_) {
    if (out_->time() < place.due || !(place.is_listed || place.in_service)) continue;
    if (place.health == Health::lost) {
      place.health = Health::dialling;
      ++place.dials;
      out_->dial(place.worker);
    } else if (place.is_linked() && place.probe == 0) {
      probe(place);
    }
  }
}

bool Membership::is_settled() const {
  constexpr int restarts_to_wait_for = 5;
  return std::ranges::none_of(places_, [](const Place& place) {
    return place.is_probe_urgent ||
           (place.worker.is_local && !place.is_linked() && place.dials <= restarts_to_wait_for);
  });
}

bool Membership::awaits_newcomers() const {
  return out_->time() < newcomers_due_ &&
         std::ranges::any_of(
             places_,
             [](const Place& place) {
               const bool is_first_dial =
                   !place.is_linked() && !place.has_served && !place.was_reported;
               return place.probe != 0 || (place.is_listed && is_first_dial);
             });
}

Membership::Workers Membership::choose(bool in_need,
                                       const std::set<NodeId>& despite_leaving) const {
  std::vector<int> candidates;
  for (const Place& place : places_) {
    if (place.is_leaving() ? !despite_leaving.contains(place.worker.node)
                           : place.health != Health::up) {
      continue;
    }
    if (in_need || place.in_service || out_->time() >= place.probation_end) {
      candidates.push_back(place.worker.place);
    }
  }
  if (std::ranges::any_of(candidates, [this](int i) { return !places_[i].unreached.empty(); })) {
    std::ranges::sort(candidates, {},
                      [this](int i) { return std::pair(!places_[i].in_service, i); });
    CliqueSearch search{[this](int a, int b) {
      return places_[std::min(a, b)].unreached.contains(std::max(a, b));
    }};
    search.extend({}, candidates);
    std::ranges::sort(candidates = search.best);
  }
  Workers chosen;
  for (const int i : candidates) chosen.push_back(places_[i].worker);
  return chosen;
}

std::vector<std::pair<Cluster::Worker, bool>> Membership::adopt(const Workers& chosen) {
  std::set<int> wanted;
  for (const Cluster::Worker& worker : chosen) wanted.insert(worker.place);
  std::vector<std::pair<Cluster::Worker, bool>> newcomers;
  for (Place& place : places_) {
    if (!wanted.contains(place.worker.place)) {
      withdraw(place);
    } else if (!std::exchange(place.in_service, true) && !place.is_leaving()) {
      place.dials = 0;
      place.returned = out_->time();
      newcomers.emplace_back(place.worker, std::exchange(place.has_served, true));
    }
  }
  return newcomers;
}

Membership::Workers Membership::arrange(Workers chosen, int stages) {
  const auto order_of = [this](const Cluster::Worker& worker) {
    return places_[worker.place].order;
  };
  std::ranges::sort(chosen, {}, order_of);
  std::vector<Place*> successors;
  for (const Cluster::Worker& worker : chosen) {
    Place& place = places_[worker.place];
    if (!std::exchange(place.has_stage, false)) successors.push_back(&place);
  }
  auto successor = successors.begin();
  for (Place& place : places_) {
    if (!std::exchange(place.has_stage, false) || successor == successors.end()) continue;
    std::swap(place.order, (*successor++)->order);
  }
  std::ranges::sort(chosen, {}, order_of);
  for (int i = 0; i < std::min<int64_t>(stages, std::ssize(chosen)); ++i) {
    places_[chosen[i].place].has_stage = true;
  }
  return chosen;
}

size_t Membership::listed() const { return std::ranges::count(places_, true, &Place::is_listed); }

std::set<NodeId> Membership::staying() const {
  std::set<NodeId> nodes;
  for (const Place& place : places_) {
    if (place.is_linked() && !place.is_leaving()) nodes.insert(place.worker.node);
  }
  return nodes;
}

Membership::Workers Membership::in_service() const {
  Workers workers;
  for (const Place& place : places_) {
    if (place.in_service) workers.push_back(place.worker);
  }
  return workers;
}

std::set<NodeId> Membership::leaving() const {
  std::set<NodeId> nodes;
  for (const Place& place : places_) {
    if (place.is_leaving()) nodes.insert(place.worker.node);
  }
  // A node may have been listed again under another address.
  for (const NodeId node : nodes.empty() ? std::set<NodeId>() : staying()) nodes.erase(node);
  return nodes;
}

}  // namespace troupe
