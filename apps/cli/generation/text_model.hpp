#pragma once

// What generate, chat and serve share.

#include "flags/flags.hpp"
#include "flags/sampling_flags.hpp"
#include "troupe/lm/generator.hpp"
#include "troupe/lm/model_folder.hpp"

namespace troupe::cli {

struct GenerationFlags : StageFlags {
  std::string model;
  ChatFlags chat_format;
  SamplingFlags sampling;
  lm::GeneratorOptions generator;
  RecoveryOptions recovery;

  /// `usual_tokens` is as for `SamplingFlags`.
  void add_to(Command& command, std::string_view usual_tokens);
  /// For a command that draws many texts at once.
  void add_sequences_to(Command& command);
};

/// A model's files, read and checked. Any thread may use it.
struct TextModel {
  /// Says which of the model's settings go unused.
  explicit TextModel(const GenerationFlags& flags);

  lm::ModelFolder folder;
  lm::TextFormat format;
  lm::GenerationConfig settings;
  lm::Ids stops;
  bool has_fixed_date;

  /// Says so if the template is neither the model's nor the user's.
  void note_template(const GenerationFlags& flags) const;
  lm::Ids text_prompt(std::string_view text) const;
  lm::Ids chat_prompt(const std::vector<lm::Message>& messages,
                      std::string_view variables = "{}") const;
  lm::Request request(lm::Ids prompt, const SamplingFlags& sampling, int64_t usual_tokens) const;
};

/// That model on its stages.
struct RunningModel {
  RunningModel(const GenerationFlags& flags, const TextModel& model);

  Cluster cluster;
  Pipe pipe;
  lm::Generator generator;
};

/// Writes to standard output at once, with no control characters if that is a terminal.
void print_now(const std::string& text);

}  // namespace troupe::cli
