#pragma once

// Frozen weights in a narrower type than their layers built them in; see `Holding`.

#include <cstdint>

#include "model/built_layer.hpp"
#include "model/inventory.hpp"

namespace troupe::pipeline {

/// New memory for a narrowed weight, given its first rows or all. A weight that 16 bits might round
/// stays wide.
Tensor room_for(const TensorInfo& info, const Tensor& rows, Device device = {});

/// Stores `rows` in `held`, from `first_row` on, and quantizes them if `held` has blocks.
void set_rows(const TensorInfo& info, const Tensor& held, const Tensor& rows, int64_t first_row);

/// Builds a layer as a stage holds it. A narrowed weight that is `given` has no memory yet.
BuiltLayer build_held(const Model& model, int index, const Inventory& inventory, uint64_t seed,
                      Device device = {});

/// Builds a layer whose narrowed weights are filled with one row, and never exist in f32.
BuiltLayer build_for_timing(const Model& model, int index, const Inventory& inventory);

}  // namespace troupe::pipeline
