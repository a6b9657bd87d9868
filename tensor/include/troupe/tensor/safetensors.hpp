#pragma once

#include <cstdint>
#include <filesystem>

#include "troupe/tensor/file.hpp"
#include "troupe/tensor/weights.hpp"

namespace troupe {

/// The format's own limit.
inline constexpr int64_t max_safetensors_header = 100'000'000;

/// Checks the whole layout of the file, and leaves it open for the tensors to be read from. A file
/// that is missing, truncated or malformed is an `InputError`. Any thread may read the tensors,
/// each time into new host memory.
Weights read_safetensors(const std::filesystem::path& path);

/// Reads and writes one tensor at a time. The file appears whole or not at all. A name that is not
/// UTF-8 or is `__metadata__` is an `InputError`, a tensor of another shape than it declares a
/// `ShapeError`, and a failure to write an `Error` that names the file.
void write_safetensors(const std::filesystem::path& path, const Weights& weights);
/// The same, into an open file that the caller commits.
void write_safetensors(AtomicFile& file, const Weights& weights);

}  // namespace troupe
