#pragma once

// What `train` keeps in --out beside the model.

#include <filesystem>

#include "flags/flags.hpp"
#include "troupe/lm/model_folder.hpp"

namespace troupe::cli {

inline constexpr auto checkpoints_folder = "checkpoints";
inline constexpr auto settings_file = "settings.toml";
inline constexpr auto history_file = "history.jsonl";
inline constexpr auto report_file = "report.html";
inline constexpr auto reference_file = "checkpoints/reference.json";

bool has_checkpoints(const std::filesystem::path& out);
/// Whether a run has left its checkpoints or its history there.
bool holds_run(const std::filesystem::path& out);

/// Removes what killed runs have left half written, and unless this run has resumed, all the files
/// of an earlier run. Call it once the pipe has locked the folder, and before writing to the
/// folder.
void clear_run_folder(const TrainFlags& flags, const lm::ModelFolder& model);

}  // namespace troupe::cli
