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

}  // namespace troupe::lm
