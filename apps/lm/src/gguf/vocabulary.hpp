#pragma once

#include "gguf/gguf_file.hpp"
#include "troupe/lm/model_folder.hpp"

namespace troupe::lm {

/// Adds the tokenizer, the special tokens and the chat template. Throws an `InputError` for a
/// tokenizer that llama.cpp does not have, and adds lesser differences to `notes`.
void add_gguf_vocabulary(GgufFile& file, const ModelFolder& model, std::vector<std::string>& notes);

}  // namespace troupe::lm
