#pragma once

// Products in which each group of rows has a weight of its own, as a mixture of experts needs. The
// groups' sizes stay on the device, so nothing here waits, and a graph can capture all of it.

#include <cstdint>

#include "troupe/tensor/tensor.hpp"

namespace troupe {

/// The positions of the `k` largest values in the last dimension, as i64 [..., k]. The largest
/// comes first, and of equal values the earliest.
Tensor top_k_indices(const Tensor& x, int64_t k);

/// Choices, sorted by the group that they chose and otherwise left in their order. All are i64.
struct Groups {
  Tensor choices;   ///< [rows]: each row's position in the flattened choices.
  Tensor choosers;  ///< [rows]: the chooser that made each row's choice.
  Tensor ends;      ///< [groups]: one past each group's last row.
};

/// `choices` is [choosers, k], with values below `groups`. It gives choosers * k rows.
Groups sort_into_groups(const Tensor& choices, int64_t groups);

/// `linear` on `x` [rows, in], where the rows of group g use rows [g * out, (g + 1) * out) of
/// `weights`, which is [groups * out, in]. Frozen weights may be narrow, as in `linear`. The result
/// is added to `start`, if that is defined.
Tensor grouped_linear(const Tensor& x, const Tensor& weights, const Groups& groups,
                      const Tensor& start = {});

}  // namespace troupe
