#include "world.hpp"

namespace troupe::simulator {

World::World(uint64_t seed, int machines)
    : dice(seed), machines_(machines), ends_(machines * machines_.size()), cuts_(ends_.size()) {}

bool World::run_next() {
  if (agenda_.empty()) return false;
  const auto next = agenda_.extract(agenda_.begin());
  now_ = next.key();
  next.mapped()();
  return true;
}

void World::after(double seconds, Thunk action) {
  agenda_.emplace(now_ + std::max(seconds, 0.0), std::move(action));
}

void World::after(int machine, double seconds, Thunk action) {
  after(seconds, [this, machine, process = id(machine), action = std::move(action)] {
    if (id(machine) != process) return;
    if (machines_[machine].freezes == 0) {
      action();
    } else {
      machines_[machine].postponed.push_back(action);
    }
  });
}

void World::boot(int machine, std::function<void(NodeId)> on_lost) {
  machines_[machine].id = ++serial_ * 10000 + machine;
  machines_[machine].on_lost = std::move(on_lost);
}

void World::kill(int machine, bool silently) {
  machines_[machine].id = 0;
  machines_[machine].postponed.clear();
  for (int peer = 0; peer < std::ssize(machines_); ++peer) {
    if (const EndPtr end = end_at(machine, peer)) close(end, !silently);
  }
}

void World::freeze(int machine, int change) {
  Machine& frozen = machines_[machine];
  frozen.freezes = std::max(frozen.freezes + change, 0);
  for (Thunk& action : std::exchange(frozen.postponed, {})) after(machine, 0, std::move(action));
  for (int peer = 0; peer < std::ssize(machines_); ++peer) {
    review(machine, peer);
    review(peer, machine);
  }
}

void World::cut(int from, int to, int change) {
  cuts_[from * machines_.size() + to] += change;
  review(to, from);
}

// A frozen process counts no silence.
void World::review(int machine, int peer) {
  const EndPtr end = end_at(machine, peer);
  if (!end || !end->is_open) return;
  const EndPtr other = end->other.lock();
  const bool hears =
      other && other->is_open && machines_[peer].freezes == 0 && !is_cut(peer, machine);
  if (!end->incoming.empty()) after(0, [this, end] { take_in(end); });
  if (hears || machines_[machine].freezes > 0) {
    end->silence = 0;
  } else if (end->silence == 0) {
    after(patience + dice.spread(1e-3, 0.5), [this, end, silence = end->silence = ++serial_] {
      if (end->silence == silence) close(end);
    });
  }
}

void World::close(const EndPtr& end, bool says_so) {
  if (!std::exchange(end->is_open, false)) return;
  end->incoming.clear();
  if (const EndPtr other = end->other.lock()) {
    if (says_so) transmit(other, nullptr);
    review(other->machine, end->machine);
  }
  if (id(end->machine) != 0) machines_[end->machine].on_lost(end->peer);
}

void World::dial(int from, int to, const std::function<void(NodeId)>& done) {
  after(from, dice.spread(1, 10) * latency, [=, this] { try_dial(from, to, 2, done); });
}

void World::try_dial(int from, int to, int tries_left, const std::function<void(NodeId)>& done) {
  if (is_cut(from, to) || is_cut(to, from) || machines_[to].freezes > 0) {
    const auto again = [=, this] { try_dial(from, to, tries_left - 1, done); };
    tries_left == 0 ? done(0) : after(from, patience / 2, again);
    return;
  }
  if (id(to) != 0 && !(is_linked(from, id(to)) && is_linked(to, id(from)))) {
    for (const EndPtr& old : {EndPtr(end_at(from, to)), EndPtr(end_at(to, from))}) {
      if (old) close(old);
    }
    const EndPtr near = end_at(from, to) = std::make_shared<End>(End{from, id(to)});
    const EndPtr far = end_at(to, from) = std::make_shared<End>(End{to, id(from)});
    near->other = far;
    far->other = near;
  }
  done(id(to));
}

bool World::is_linked(int from, NodeId peer) const {
  const EndPtr& end = ends_[from * machines_.size() + machine_of(peer)];
  return end && end->is_open && end->peer == peer;
}

void World::send(int from, NodeId to, Thunk deliver) {
  if (to == id(from)) {
    after(from, 0, std::move(deliver));
  } else if (is_linked(from, to)) {
    if (const EndPtr other = end_at(from, machine_of(to))->other.lock()) {
      transmit(other, std::move(deliver));
    }
  }
}

// An empty message is the end of the link.
void World::transmit(const EndPtr& to, Thunk deliver) {
  if (!to->is_open) return;
  const bool is_slow =
      machines_[to->machine].slowdowns + machines_[machine_of(to->peer)].slowdowns > 0;
  const double delay = is_slow ? dice.spread(0.05, 3) : latency * (1 + dice.below(8));
  to->incoming.emplace_back(now_ + delay, std::move(deliver));
  after(delay, [this, to] { take_in(to); });
}

void World::take_in(const EndPtr& end) {
  while (!end->incoming.empty() && end->incoming.front().first <= now_) {
    if (machines_[end->machine].freezes > 0 || is_cut(machine_of(end->peer), end->machine)) return;
    const Thunk deliver = std::move(end->incoming.front().second);
    end->incoming.pop_front();
    deliver ? deliver() : close(end);
  }
}

}  // namespace troupe::simulator
