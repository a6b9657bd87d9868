#pragma once

// A draw's call number is `scale * tensor[1] + calls`, all wrapping around. A graph does not know
// how many draws will have come before a replay, so it reads that from `tensor`. Whatever derives
// new call numbers from old ones is therefore linear: it comes out the same in a graph and outside.

#include "troupe/tensor/random.hpp"
#include "troupe/tensor/random_draw.hpp"

namespace troupe {

/// The calling thread's.
const RandomState& random_state();

/// The `RandomDraw::key` of draws under `state`.
Tensor key_tensor(const RandomState& state, Device device);

/// Takes the next `count` draws, and returns a key under which they are numbered from 0.
Tensor take_draws(uint64_t count, Device device);

/// Takes one draw, and returns a state with any number of its own. What follows a branch or a loop
/// thus does not depend on the way taken through it.
RandomState fork_draws();

}  // namespace troupe
