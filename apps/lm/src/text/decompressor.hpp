#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "troupe/tensor/file.hpp"

namespace troupe::lm {

/// Gives the next piece of a file's contents, and an empty one at their end.
using ByteSource = std::function<std::string()>;

/// "gzip", "zstd", "xz" or "bzip2" if `start` begins with that format's signature, and otherwise
/// empty. Signatures of fewer than `shortest_signature` bytes are overlooked.
std::string_view compression_of(std::string_view start, size_t shortest_signature = 0);

/// The contents of `file`, decompressed if its first bytes call for that. The source throws an
/// `InputError` where compressed data is truncated or damaged.
ByteSource decompressed(InputFile file);

}  // namespace troupe::lm
