#include "driver/membership.hpp"

#include <algorithm>

namespace troupe::pipeline {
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

Membership::Membership(Outbox& out, const Workers& places, const Workers& in_service,
                       double patience)
    : out_(&out), patience_(patience) {
  for (const Cluster::Worker& worker : places) places_.push_back({worker});
  for (const Cluster::Worker& worker : in_service) {
    places_[worker.place].health = Health::up;
    places_[worker.place].in_service = true;
  }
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
  const bool is_relapse = place.returned && out_->now - *place.returned < 6 * patience_;
  place.relapses = is_relapse ? std::min(place.relapses + 1, 6) : 0;
  place.probation_end = out_->now + patience_ * ((1 << place.relapses) - 1);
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
    for (int i = place.worker.place + 1; i < std::ssize(places_); ++i) place.unreached.insert(i);
    place.is_probe_urgent = true;
    probe(place);
  }
}

// A node that has been away may be cut from its peers, or may have taken another driver's job.
void Membership::receive(const Connected& connected) {
  Place& place = places_.at(connected.place);
  if (!connected.worker) {
    dial_later(place);
    return;
  }
  if (connected.worker->node != place.worker.node) place = {*connected.worker};
  place.health = place.worker.is_local ? Health::up : Health::unchecked;
  if (place.worker.is_local) return;
  for (int i = 0; i < std::ssize(places_); ++i) {
    if (i > connected.place) place.unreached.insert(i);
    if (i < connected.place) places_[i].unreached.insert(connected.place);
    if (i <= connected.place && places_[i].is_linked()) places_[i].due = out_->now;
  }
}

void Membership::probe(Place& place) {
  Probe request{out_->self};
  for (const int peer : place.unreached) {
    if (places_[peer].is_linked()) request.targets.push_back(places_[peer].worker);
  }
  if (request.targets.empty() && place.health == Health::up && !place.is_probe_urgent) return;
  place.probe = request.id = out_->new_id();
  place.due = out_->wake_in(patience_);
  out_->send({place.worker.node, host_name}, std::move(request));
}

void Membership::receive(const Probed& probed) {
  const auto place = std::ranges::find(places_, probed.id, &Place::probe);
  if (place == places_.end()) return;
  place->probe = 0;
  place->is_probe_urgent = false;
  std::erase_if(place->unreached, [&](int peer) {
    return std::ranges::count(probed.reached, places_[peer].worker.node) > 0;
  });
  if (place->health == Health::unchecked && !probed.busy) place->health = Health::up;
}

void Membership::poll() {
  for (Place& place : places_) {
    if (out_->now < place.due) continue;
    if (place.health == Health::lost) {
      place.health = Health::dialling;
      ++place.dials;
      out_->emit(Connect{place.worker});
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

Membership::Workers Membership::choose(bool in_need) const {
  std::vector<int> candidates;
  for (const Place& place : places_) {
    if (place.health != Health::up) continue;
    if (in_need || place.in_service || out_->now >= place.probation_end) {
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

Membership::Workers Membership::adopt(const Workers& chosen) {
  Workers returned;
  for (Place& place : places_) {
    if (std::ranges::count(chosen, place.worker.place, &Cluster::Worker::place) == 0) {
      withdraw(place);
    } else if (!std::exchange(place.in_service, true)) {
      place.dials = 0;
      place.returned = out_->now;
      returned.push_back(place.worker);
    }
  }
  return returned;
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
    if (place.health == Health::leaving) nodes.insert(place.worker.node);
  }
  return nodes;
}

}  // namespace troupe::pipeline
