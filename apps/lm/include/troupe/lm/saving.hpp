#pragma once

#include <cstdint>
#include <filesystem>

#include "troupe/lm/model_folder.hpp"

namespace troupe::lm {

struct SaveOptions {
  /// f32, bf16 or f16. Training and merging compute in f32, so only f32 keeps every bit.
  DType dtype = DType::f32;
  /// A larger model is divided into shards of at most this size, or of one tensor each. An adapter
  /// is always one file, since PEFT reads no shards.
  int64_t shard_bytes = 5'000'000'000;
};

/// `ModelFolder::write`, with a choice of the type and the shards. A finite value that the type
/// cannot hold is an `InputError`, and leaves the folder as it was.
void save_model(const ModelFolder& model, const std::filesystem::path& folder,
                const Weights& trained, const SaveOptions& options);

}  // namespace troupe::lm
