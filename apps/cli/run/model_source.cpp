#include "run/model_source.hpp"

#include "troupe/tensor/checksum.hpp"
#include "troupe/tensor/lazy_rows.hpp"

namespace troupe::cli {
namespace {

const std::filesystem::path& base_folder(const lm::ModelFolder& model) {
  return model.base_location.empty() ? model.location : model.base_location;
}

std::string repository_of(const std::string& name) { return name.substr(0, name.find('@')); }

bool names_commit(const std::string& name) {
  constexpr size_t digits = 40;
  const std::string revision = name.substr(repository_of(name).size());
  return revision.size() == 1 + digits &&
         revision.find_first_not_of("0123456789abcdef", 1) == std::string::npos;
}

}  // namespace

std::string describe_weights(const Weights& weights) {
  if (weights.empty()) return "random";
  Checksum checksum;
  for (const auto& [name, tensor] : weights) {
    for_each_piece(tensor, [&](const Tensor& piece) { checksum.add(piece); });
  }
  return "checksum " + checksum.text();
}

// The Hub's cache keeps each commit's files in a folder of that name.
std::string hub_commit(const lm::ModelFolder& model) {
  if (model.origin.empty() || model.origin.starts_with('/')) return "";
  return fmt::format("{}@{}", repository_of(model.origin), base_folder(model).filename().string());
}

std::string frozen_source(const lm::ModelFolder& model, const std::filesystem::path& out) {
  if (model.config.lora.rank == 0 || !model.config.lora.replaced_weights.empty()) return "";
  const lm::ModelFolder base{.location = base_folder(model)};
  if (!out.empty() && base.is_stored_in(out)) return "";
  const std::string commit = hub_commit(model);
  return commit.empty() ? model.origin : commit;
}

std::string at_first_commit(const std::string& model, const std::string& commit) {
  if (std::error_code ignored; std::filesystem::is_directory(model, ignored)) return model;
  return repository_of(model) == repository_of(commit) && !names_commit(model) ? commit : model;
}

void expect_source(const std::string& model, const CheckpointSummary& saved) {
  if (saved.sourced.empty()) return;
  std::string problem = model.empty() ? "there is no --model" : model + " has no weights";
  try {
    if (!model.empty() &&
        !lm::ModelFolder::open(model, lm::Hub::from_environment()).weights.empty())
      return;
  } catch (const InputError& error) {
    problem = error.what();
  }
  throw ChangedSource(
      "the run needs '{}' and {} more frozen weights from {}, and {}; put the original back, or "
      "resume with a copy of it",
      saved.sourced.front(), saved.sourced.size() - 1, saved.source, problem);
}

}  // namespace troupe::cli
