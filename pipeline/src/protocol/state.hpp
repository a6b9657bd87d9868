#pragma once

#include <cstdint>
#include <map>
#include <string>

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

/// Where an item lies in a checkpoint.
struct FileSpan {
  std::string path;  ///< Absolute, as the driver sees it.
  int64_t position = 0;
  std::string checksum;
  TROUPE_FIELDS(path, position, checksum)
};

/// One parameter or buffer with its optimizer's state, as a stage holds them.
struct TensorValues {
  int64_t updates = 0;
  std::map<std::string, Tensor> slots;  ///< By `StateItem::slot`.
};

}  // namespace troupe::pipeline
