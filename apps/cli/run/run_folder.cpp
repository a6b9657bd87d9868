#include "run/run_folder.hpp"

#include <algorithm>
#include <array>

#include "troupe/tensor/file.hpp"

namespace troupe::cli {

bool has_checkpoints(const std::filesystem::path& out) {
  std::error_code absent;
  const auto is_checkpoint = [](const std::filesystem::path& path) {
    return path.filename().native().starts_with("step-") && !path.has_extension();
  };
  return std::ranges::any_of(std::filesystem::directory_iterator(out / checkpoints_folder, absent),
                             is_checkpoint);
}

bool holds_run(const std::filesystem::path& out) {
  std::error_code ignored;
  return has_checkpoints(out) || exists(out / history_file, ignored);
}

void clear_run_folder(const TrainFlags& flags, const lm::ModelFolder& model) {
  constexpr std::array own_files{report_file, history_file, settings_file, reference_file};
  lm::ModelFolder::remove_drafts(flags.out);
  for (const char* name : own_files) AtomicFile::remove_drafts(flags.out / name);
  // The pipe has already removed any checkpoints that it does not resume.
  if (has_checkpoints(flags.out)) return;
  if (!model.is_stored_in(flags.out)) lm::ModelFolder::remove(flags.out, flags.data.chat_template);
  for (const char* name : own_files) remove(flags.out / name);
}

}  // namespace troupe::cli
