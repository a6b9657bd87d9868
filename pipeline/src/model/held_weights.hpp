#pragma once

// Frozen weights in a narrower type than their layers built them in; see `Holding`.

#include <cstdint>

#include "model/built_layer.hpp"
#include "model/inventory.hpp"

namespace troupe::pipeline {

/// A copy of `value` as a stage holds it. A value that 16 bits would round stays wide.
Tensor narrowed(const TensorInfo& info, const Tensor& value);

/// Builds a layer as a stage holds it. A narrowed weight that is `given` has no memory yet.
BuiltLayer build_held(const Model& model, int index, const Inventory& inventory, uint64_t seed,
                      Device device = {});

/// Builds a layer whose narrowed weights are filled with one row, and never exist in f32.
BuiltLayer build_for_timing(const Model& model, int index, const Inventory& inventory);

}  // namespace troupe::pipeline
