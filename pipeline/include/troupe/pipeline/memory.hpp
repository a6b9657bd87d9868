#pragma once

#include <cstdint>
#include <vector>

#include "troupe/pipeline/pipe.hpp"

namespace troupe {

/// The bytes that one layer needs for one microbatch.
struct Footprint {
  int64_t input = 0;
  int64_t kept = 0;     ///< From its forward pass until its last gradient, the input included.
  int64_t scratch = 0;  ///< Beside that, only while one of its passes runs.
  /// Whether it reads its weights only with `embedding`, so that their gradients are a few rows.
  bool only_looks_up = false;
};

/// One for each layer.
using Footprints = std::vector<Footprint>;

/// The most bytes of tensors that each stage holds at once, while a pipe loads its weights and then
/// trains by `plan` with AdamW. `microbatches` has an entry for each microbatch of that plan.
std::vector<int64_t> peak_tensor_bytes(const Model& model, const PipeOptions& options,
                                       const Plan& plan,
                                       const std::vector<Footprints>& microbatches);

/// The memory that the driver spends on backups, which it holds for local nodes and for a lone one.
/// It is 0 where they would not fit: by default, if they took over half as much as the stages'
/// weights and optimizer, and over 64 MiB.
int64_t driver_backup_bytes(const Model& model, const PipeOptions& options);

}  // namespace troupe
