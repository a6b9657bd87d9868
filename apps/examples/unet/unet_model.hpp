#pragma once

// A U-Net that takes the noise out of images, [batch, 1, height, width]. With two levels:
//
//   image ═════════════════════════════════════════════════════════════════════════▶ head
//     └▶ encode0 ─▶ down0 ═════════════════════════════════════════▶ up0 ─▶ decode0 ──┘
//                     └▶ encode1 ─▶ down1 ═══════▶ up1 ─▶ decode1 ────┘
//                                     └▶ middle ────┘
//
// The double arrows are skips. Wherever the pipeline is cut, each goes straight to the stage that
// needs it.

#include <cstdint>

#include "troupe/pipeline/model.hpp"

namespace unet {

struct Settings {
  int64_t channels = 16;  ///< At full size. Each level down has twice as many.
  int levels = 2;         ///< How often the height and the width are halved; they must allow it.

  TROUPE_FIELDS(channels, levels)
};

troupe::Model make_model(const Settings& settings);

/// From then on, `ModelSpec("unet", settings)` names the model. Call it at the start of `main`.
void register_model();

}  // namespace unet
