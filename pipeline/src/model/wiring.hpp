#pragma once

#include <map>
#include <string>
#include <vector>

#include "troupe/pipeline/model.hpp"

namespace troupe::pipeline {

using WireId = int;

/// Which layer feeds which. A wire carries one `Batch` per microbatch forward, and its tensors'
/// gradients back. The loss counts as the layer after the last.
///
///   driver ─0─▶ layer 0 ─1─▶ layer 1 ─2─▶ layer 2 ─3─▶ loss ─4─▶ driver
///      │           └──────── a skip: 6 ──────▲          ▲
///      └────────────────────── the target: 5 ───────────┘
class Wiring {
 public:
  static constexpr int driver = -1;

  struct Wire {
    int from, to;      ///< Layers, or `driver`.
    std::string skip;  ///< The skip's full name; empty for any other wire.
  };

  /// Throws an `InputError` that lists every skip which is unmatched, repeated or out of order.
  explicit Wiring(const Model& model);

  int loss_layer() const { return layers_; }
  static WireId into(int layer) { return layer; }
  WireId result() const { return layers_ + 1; }
  WireId target() const { return layers_ + 2; }

  /// Without a loss, the last layer feeds the driver, and the loss's wires are left out.
  std::map<WireId, Wire> wires(bool with_loss) const;

 private:
  int layers_;
  std::vector<Wire> skips_;
};

}  // namespace troupe::pipeline
