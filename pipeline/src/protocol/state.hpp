#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "troupe/actors/wire.hpp"

namespace troupe::pipeline {

/// One tensor of a run's state, under a name that does not depend on the split.
struct StateItem {
  std::string name;  ///< Of a parameter or a buffer.
  std::string slot;  ///< Empty for its value, or else what the optimizer calls this tensor.
  DType dtype = DType::f32;
  Shape shape;
  int64_t updates = 0;  ///< With the value: how often the optimizer has changed it.

  int64_t bytes() const { return shape.product() * size_of(dtype); }
  TROUPE_FIELDS(name, slot, dtype, shape, updates)
};

/// All that training goes on from, to be read one tensor at a time.
struct State {
  int64_t steps = 0;
  std::vector<StateItem> items;
  std::function<Tensor(size_t item)> read;
};

}  // namespace troupe::pipeline
