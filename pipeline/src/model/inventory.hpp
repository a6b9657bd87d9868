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
  Holding holding = Holding::as_built;
  /// The type in a stage's memory. Outside the stage, the tensor always has `shape` and `dtype`.
  DType held = dtype;
  int64_t muon_matrices = 0;  ///< As `optim::muon_matrices`; for a tie, the least of its uses.

  TROUPE_FIELDS(owner, uses, shape, dtype, is_parameter, trained, given, holding, held,
                muon_matrices)

  bool is_narrowed() const { return held != dtype; }
  bool asks_for_blocks() const { return holding == Holding::q8 || holding == Holding::q4; }
  int64_t held_bytes() const;
  /// With its optimizer's state, if that is AdamW's two moments.
  int64_t state_bytes() const { return held_bytes() * (trained ? 3 : 1); }
};

inline bool is_frozen(const TensorInfo& tensor) { return tensor.is_parameter && !tensor.trained; }

/// A model's tensors, in the order in which the gradient norm adds up.
using Inventory = std::vector<TensorInfo>;

/// Builds each layer in turn, without touching its parameters' memory. Throws an `InputError` for
/// an empty model, a name that is used twice, or a tie that does not fit.
Inventory take_inventory(const Model& model);

/// Sets `held` for the frozen tensors, for stages on the CPU that start from `stored`.
void narrow_frozen(Inventory& inventory, const Weights& stored);

}  // namespace troupe::pipeline
