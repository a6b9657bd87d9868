#include "run_folder.hpp"

#include <array>

#include "troupe/tensor/file.hpp"

namespace troupe::cli {

bool has_checkpoints(const std::filesystem::path& out) {
  std::error_code absent;
  return !is_empty(out / checkpoints_folder, absent) && !absent;
}

bool holds_run(const std::filesystem::path& out) {
  std::error_code ignored;
  return has_checkpoints(out) || exists(out / history_file, ignored);
}

bool is_in_place(const TrainFlags& flags, const lm::ModelFolder& model) {
  std::error_code ignored;
  return equivalent(flags.out, model.location, ignored);
}

void clear_run_folder(const TrainFlags& flags, const lm::ModelFolder& model) {
  constexpr std::array own_files{report_file, history_file, settings_file};
  lm::ModelFolder::remove_drafts(flags.out);
  for (const char* name : own_files) AtomicFile::remove_drafts(flags.out / name);
  // The pipe has removed any checkpoints that it does not resume.
  if (peek_checkpoint(flags.out / checkpoints_folder)) return;
  if (!is_in_place(flags, model)) lm::ModelFolder::remove(flags.out, flags.data.chat_template);
  for (const char* name : own_files) remove(flags.out / name);
}

}  // namespace troupe::cli
