#pragma once

#include <string>
#include <vector>

#include "troupe/pipeline/model.hpp"

namespace troupe::pipeline {

/// One parameter or buffer, without its values.
struct TensorInfo {
  /// One layer's use of the tensor.
  struct Use {
    int layer = 0;
    std::string name;
    TROUPE_FIELDS(layer, name)
  };

  Use owner;              ///< For a tie, the leader. The tensor goes by this name.
  std::vector<Use> uses;  ///< In layer order, the owner included; more than one for a tie.
  Shape shape;
  DType dtype = DType::f32;
  bool is_parameter = false;
  bool trained = false;
  bool given = false;  ///< The driver will send the initial values.

  TROUPE_FIELDS(owner, uses, shape, dtype, is_parameter, trained, given)
};

/// A model's tensors, in the order in which the gradient norm adds up.
using Inventory = std::vector<TensorInfo>;

/// Builds each layer in turn, without touching its parameters' memory. Throws an `InputError` for
/// an empty model, a name that is used twice, or a tie that does not fit.
Inventory take_inventory(const Model& model);

}  // namespace troupe::pipeline
