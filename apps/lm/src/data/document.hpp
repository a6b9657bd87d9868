#pragma once

#include <filesystem>
#include <functional>

#include "troupe/lm/tokenizer.hpp"

namespace troupe::lm {

/// Calls `take` with a text file's ids, a piece at a time. The ids are the same as if the text were
/// encoded whole.
void read_document(const std::filesystem::path& path, const Tokenizer& tokenizer,
                   const std::function<void(const Ids&)>& take);

}  // namespace troupe::lm
