#pragma once

// For tests that script one story.

#include "simulation.hpp"

namespace troupe::simulator {

using Kind = PipeEvent::Kind;

inline std::vector<double> times_of(const Simulation& sim, Kind kind) {
  std::vector<double> times;
  for (const auto& [time, event] : sim.log.events) {
    if (event.kind == kind) times.push_back(time);
  }
  return times;
}

inline void at_step(Simulation& sim, int64_t due, const Thunk& action) {
  sim.on_step = [due, action](int64_t step) {
    if (step == due) action();
  };
}

inline void cut_both_ways(Simulation& sim, int a, int b, int change = 1) {
  sim.world.cut(a, b, change);
  sim.world.cut(b, a, change);
}

}  // namespace troupe::simulator
