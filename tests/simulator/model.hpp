#pragma once

// The simulated model. Each layer has a trained number with a moment, and a frozen number. An
// update hashes the batch and the rate into them, so a step that is lost, repeated or misplaced
// shows.

#include <bit>
#include <cstdint>
#include <vector>

#include "planning/pipe_spec.hpp"

namespace troupe::simulator {

inline int64_t mix(int64_t a, int64_t b) {
  const uint64_t x = (static_cast<uint64_t>(a) * 0x9e3779b97f4a7c15 + b + 1) * 0xbf58476d1ce4e5b9;
  return static_cast<int64_t>((x ^ x >> 29) >> 16);
}

/// One tensor of the inventory.
struct Parameter {
  int64_t value = 0, moment = 0, updates = 0;

  bool operator==(const Parameter&) const = default;
  void update(int64_t gradient, double rate) {
    moment = mix(moment, gradient);
    value = mix(mix(value, moment), std::bit_cast<int64_t>(rate));
    ++updates;
  }
};

using Parameters = std::vector<Parameter>;

/// A microbatch's loss, given the hash of all the values in the inventory's order.
inline double loss_of(int64_t hash, int64_t input) {
  return static_cast<double>(mix(hash, input) % 1'000'000);
}

/// Each layer takes 1 MiB. If it `has_source`, the stages must be given the frozen numbers. The
/// result lasts as long as the program.
const pipeline::PipeSpec& spec_of(int layers, int microbatches, bool has_source);

}  // namespace troupe::simulator
