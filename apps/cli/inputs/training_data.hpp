#pragma once

#include <string>
#include <vector>

#include "flags/flags.hpp"
#include "troupe/lm/model_folder.hpp"
#include "troupe/lm/samples.hpp"

namespace troupe::cli {

/// The data of a training run, read and checked.
struct TrainingData {
  TrainingData(const TrainFlags& flags, const lm::ModelFolder& model);

  /// The default format, whose tokens are bytes, if the data is all token ids.
  lm::TextFormat format;
  lm::Corpus all;  ///< All of --data, with the part that --val-fraction holds out.
  lm::Corpus training, validation;
  bool has_text = false;  ///< Rather than token ids alone.
  bool is_split = false;  ///< Whether `validation` is the end of `all`.
  lm::SampleLengths lengths;

  bool has_conversations() const { return all.summary.has(lm::RecordForm::conversation); }
};

/// What a model needs beside its adapter's matrices or its weights, in order to chat.
struct ChatTuning {
  lm::Ids trained_rows;
  std::optional<lm::StopAfter> stop_after;

  /// Also makes `model` train `trained_rows`, and save the template and its stop token.
  static ChatTuning prepare(const TrainFlags& flags, const TrainingData& data,
                            lm::ModelFolder& model);
};

}  // namespace troupe::cli
