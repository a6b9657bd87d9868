#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>

#include "troupe/tensor/weights.hpp"

namespace troupe::lm {

/// The names of the tensors in each file, from a model.safetensors.index.json.
std::map<std::string, std::set<std::string>> read_index(const std::filesystem::path& path);

/// A folder's weights, from one safetensors file or from shards; empty if it has none. Throws an
/// `InputError` if it has them in another form.
Weights read_stored_weights(const std::filesystem::path& folder);

/// Weights by the name of their file.
using Shards = std::map<std::string, Weights>;

/// Divides the weights as `transformers` does: in order, into files of at most `shard_bytes` or of
/// one tensor. Weights that fit one file go into model.safetensors.
Shards divide_into_shards(const Weights& weights, int64_t shard_bytes);

/// The text of model.safetensors.index.json.
std::string format_index(const Shards& shards);

bool is_shard_name(std::string_view name);

}  // namespace troupe::lm
