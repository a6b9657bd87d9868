#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "troupe/lm/model_folder.hpp"

namespace troupe::lm {

/// Writes `model` as one file for llama.cpp, with its tokenizer, chat template and stop tokens, and
/// with any adapter merged in. Matrices are stored as `dtype`, which is f32, bf16, f16 or q8.
///
/// A model or a tokenizer that llama.cpp would compute differently is an `InputError` that names
/// the difference. The result lists lesser differences, for the user. A failure leaves `path` as it
/// was.
std::vector<std::string> export_gguf(const ModelFolder& model, const std::filesystem::path& path,
                                     DType dtype = DType::f16);

}  // namespace troupe::lm
