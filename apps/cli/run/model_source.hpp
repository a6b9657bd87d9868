#pragma once

// Where a run's first weights come from, and how a resumed run finds them again.

#include <string>

#include "flags/flags.hpp"
#include "troupe/lm/model_folder.hpp"

namespace troupe::cli {

/// "random", or a checksum, for which it reads them all.
std::string describe_weights(const Weights& weights);

/// ORG/NAME@COMMIT if the model's full weights are from the Hub, and otherwise empty.
std::string hub_commit(const lm::ModelFolder& model);

/// That or their folder, for `CheckpointOptions::source`. It is empty, so that checkpoints hold all
/// weights, where none is frozen or where saving in `out` could replace the source.
std::string frozen_source(const lm::ModelFolder& model, const std::filesystem::path& out);

/// A branch or a tag on the Hub may have moved on since a run began. So if `model` names one in the
/// repository of `commit`, which is from `hub_commit`, this returns `commit`; and otherwise
/// `model`.
std::string at_first_commit(const std::string& model, const std::string& commit);

/// Throws a `ChangedSource` if the run in `saved` needs frozen weights and `model` gives none.
void expect_source(const std::string& model, const CheckpointSummary& saved);

}  // namespace troupe::cli
