#pragma once

#include <map>
#include <string>

#include "troupe/lm/text_format.hpp"

namespace troupe::lm {

/// The contents of a model's small files, by name.
using TextFiles = std::map<std::string, std::string>;

/// Makes `files` name the chat template of `format`, and the token that ends its turns as an EOS.
/// Files that do so already stay as they are, to the byte.
void add_chat_settings(const TextFormat& format, TextFiles& files);

}  // namespace troupe::lm
