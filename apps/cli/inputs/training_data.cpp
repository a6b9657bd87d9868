#include "inputs/training_data.hpp"

#include <algorithm>

#include "inputs/inputs.hpp"

namespace troupe::cli {
namespace {

/// The default --seq for plain text. From trained weights it is 512, or less if the text would not
/// fill a batch. Random weights learn sooner from short samples.
int64_t usual_text_length(const TrainFlags& flags, const lm::ModelFolder& model,
                          const lm::Corpus& training, const lm::Corpus& validation) {
  constexpr int64_t shortest = 64;
  if (model.weights.empty()) return shortest;
  int64_t fitting = (training.stream.size() - 1) / flags.batch.value_or(1);
  if (validation.stream.size() > 0) fitting = std::min(fitting, validation.stream.size() - 1);
  return std::clamp<int64_t>(fitting, shortest, 512);
}

bool has_read(const lm::Corpus& corpus, const std::filesystem::path& file) {
  return std::ranges::any_of(corpus.summary.files, [&](const lm::DataSummary::File& read) {
    return equivalent(read.path, file);
  });
}

}  // namespace

TrainingData::TrainingData(const TrainFlags& flags, const lm::ModelFolder& model) {
  using Split = lm::DataOptions::Split;
  if (!flags.val_data.empty() && flags.val_fraction > 0) {
    throw InputError("give --val-data or --val-fraction, not both");
  }
  DataReader reader(flags.data, model);
  all = reader.read(flags.data.paths, Split::train);
  std::tie(training, validation) = all.split(flags.val_fraction);
  is_split = flags.val_fraction > 0;
  std::vector held_out = flags.val_data.empty() ? all.summary.validation_files : flags.val_data;
  if (flags.val_data.empty()) {
    std::erase_if(held_out, [&](const auto& file) { return has_read(all, file); });
  }
  if (!held_out.empty() && !is_split) {
    validation = reader.read(held_out, Split::validation);
    for (const auto& [file, kind] : validation.summary.files) {
      if (has_read(all, file)) {
        throw InputError("--val-data gives {}, which --data trains on; hold out other data",
                         file.string());
      }
      std::erase(all.summary.unread_files, file);
    }
  }
  has_text = reader.has_read_format();
  if (!flags.data.chat_template.empty() || flags.sample > 0) reader.format();
  format = reader.format_if_read();
  lengths = choose_lengths(flags.seq, usual_text_length(flags, model, training, validation),
                           model.config);
}

ChatTuning ChatTuning::prepare(const TrainFlags& flags, const TrainingData& data,
                               lm::ModelFolder& model) {
  const lm::TextFormat& format = data.format;
  if (data.has_conversations() || !flags.data.chat_template.empty()) model.chat_format = format;
  if (model.config.lora.rank == 0 || !data.has_conversations() || flags.frozen_tokens) return {};

  const bool is_new_adapter = model.base_location.empty();
  const lm::Ids base_stops =
      is_new_adapter ? format.named_stops : lm::TextFormat::read(model.base_location).named_stops;
  const auto is_base_stop = [&](int64_t id) { return std::ranges::count(base_stops, id) > 0; };
  const std::optional<int64_t> turn_end = format.turn_end();
  ChatTuning tuning;
  // `transformers` takes the stop tokens from an adapter's base, whatever the adapter's folder
  // says.
  if (turn_end && !is_base_stop(*turn_end) && !base_stops.empty()) {
    tuning.stop_after = {*turn_end, base_stops.front()};
  }
  if (!is_new_adapter) return tuning;

  lm::Ids tokens(data.all.summary.chat_tokens.begin(), data.all.summary.chat_tokens.end());
  const bool was_tuned = format.chat.is_own && !tuning.stop_after;
  if (!was_tuned) {  // A base model has met only the tokens that begin and end a document.
    const lm::Ids untrained = model.untrained_tokens(tokens);
    std::erase_if(tokens, [&](int64_t id) {
      const bool is_known =
          id == format.eos || std::ranges::count(format.tokenizer.prefix(), id) > 0;
      return is_known && std::ranges::count(untrained, id) == 0;
    });
  }
  tuning.trained_rows = was_tuned ? model.untrained_tokens(tokens) : tokens;
  model.train_rows(tuning.trained_rows);
  const lm::Lora& lora = model.config.lora;
  if (lora.embedding_tokens.empty() && lora.head_tokens.empty()) tuning.trained_rows.clear();
  return tuning;
}

}  // namespace troupe::cli
