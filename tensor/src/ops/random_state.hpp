#pragma once

// A draw's call number is `scale * tensor[1] + calls`, with wrapping arithmetic; see `RandomState`.
// A graph does not know how many draws will have come before a replay, so it reads that count from
// `tensor`. New call numbers are therefore derived from old ones only by linear functions, which
// give the same result inside a graph and outside.

#include "troupe/tensor/random.hpp"
#include "troupe/tensor/random_draw.hpp"

namespace troupe {

/// The calling thread's state.
const RandomState& random_state();

/// The `RandomDraw::key` of draws under `state`.
Tensor key_tensor(const RandomState& state, Device device);

/// Takes the next `count` draws, and returns a key under which they are numbered from 0.
Tensor take_draws(uint64_t count, Device device);

/// Takes one draw, and returns a state from which any number of further draws can be made. The
/// draws after a branch or a loop thus do not depend on the path taken through it.
RandomState fork_draws();

/// Uniform on [0, 1), in f64. It takes two draws of 24 bits each, and so has 48.
Tensor fine_uniform(const Shape& shape, Device device);

}  // namespace troupe
