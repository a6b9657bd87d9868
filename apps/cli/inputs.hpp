#pragma once

// What several commands read, and say about it.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "troupe/lm/corpus.hpp"
#include "troupe/lm/model_folder.hpp"

namespace troupe::cli {

/// Throws an `InputError` if `command` was not given `flag`.
void require_flag(bool given, std::string_view command, std::string_view flag);

/// A folder or a name on the Hub; without either, the built-in model.
lm::ModelFolder open_model(const std::string& name);

/// Says so, if trained weights seem to have lost their tokenizer.
lm::TextFormat read_text_format(const lm::ModelFolder& model);

/// Without a path, the embedded text.
lm::Corpus read_corpus(const std::filesystem::path& path, const lm::ModelFolder& model);

/// `--seq`, checked. By default it is `usual`, or for exchanges what the longest one needs.
int64_t choose_length(std::optional<int64_t> seq, int64_t usual, const lm::ModelConfig& config,
                      const lm::Corpus& corpus);

/// Says how many exchanges do not fit, if any.
void report_overlong(const lm::Corpus& corpus, int64_t seq);

/// Says so, if the model has no weights.
void warn_if_untrained(const lm::ModelFolder& model);

/// Says so, if conversations are written in a format that the model's files do not name.
void warn_if_no_chat_template(const lm::ModelFolder& model);

/// Whether `path` is `place`, or lies under it.
bool is_within(const std::filesystem::path& path, const std::filesystem::path& place);

/// Finds out now, and not after the work, whether `model` can be saved in `out`.
void prepare_output(const std::filesystem::path& out, bool overwrite, const lm::ModelFolder& model);

}  // namespace troupe::cli
