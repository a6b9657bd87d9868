#include "checkpoint/run_record.hpp"

#include <algorithm>
#include <charconv>

#include "troupe/actors/launcher.hpp"

namespace troupe::pipeline {
namespace {

constexpr auto run_file = "run.json";
constexpr auto run_fact = "id of the run";
constexpr auto starts_fact = "starts of the run";

/// A fact that only one side has is no difference.
bool facts_agree(const Facts& then, const Facts& now) {
  return std::ranges::all_of(now, [&](const auto& fact) {
    return !then.contains(fact.first) || then.at(fact.first) == fact.second;
  });
}

Facts facts_of(const CheckpointManifest& manifest) {
  const auto& [microbatches, replicas, precision, device] = manifest.rounding;
  Facts facts = manifest.identity;
  facts["rounding"] = fmt::format("{} {} {} {}", microbatches, replicas, precision, device);
  for (const CheckpointManifest::Entry& weight : manifest.sourced) {
    facts["frozen " + weight.item.name] = weight.checksum;
  }
  return facts;
}

Facts settings_in(Facts notes) {
  notes.erase(launcher_note);
  return notes;
}

}  // namespace

std::optional<RunRecord> RunRecord::read(const std::filesystem::path& folder) try {
  const InputFile file(folder / run_file);
  if (file.size() > CheckpointManifest::max_bytes) return std::nullopt;
  RunRecord record{.manifest = CheckpointManifest::parse(file.read(0, file.size()))};
  const auto parse = [&](const char* fact, auto& number) {
    const std::string& text = record.manifest.identity[fact];
    std::from_chars(text.data(), text.data() + text.size(), number);
  };
  parse(run_fact, record.run);
  parse(starts_fact, record.starts);
  return record;
} catch (const Error&) {
  return std::nullopt;
}

void RunRecord::write(const std::filesystem::path& folder) const {
  CheckpointManifest contents = manifest;
  contents.identity[run_fact] = std::to_string(run);
  contents.identity[starts_fact] = std::to_string(starts);
  AtomicFile file(folder / run_file);
  file.write(contents.text());
  file.commit();
}

void RunRecord::remove(const std::filesystem::path& folder) {
  std::error_code ignored;
  std::filesystem::remove(folder / run_file, ignored);
}

bool RunRecord::leads_to(const CheckpointManifest& now,
                         const std::optional<Facts>& inherited) const {
  const Facts settings = settings_in(manifest.notes);
  return facts_agree(facts_of(manifest), facts_of(now)) &&
         (settings == settings_in(now.notes) || (inherited && settings == settings_in(*inherited)));
}

}  // namespace troupe::pipeline

troupe::Facts troupe::peek_run_notes(const std::filesystem::path& folder) {
  return pipeline::RunRecord::read(folder).value_or(pipeline::RunRecord{}).manifest.notes;
}

bool troupe::is_requeued_run(const std::filesystem::path& folder) {
  if (!is_relaunched() || launcher_job().empty()) return false;
  std::optional<CheckpointSummary> saved = peek_checkpoint(folder);
  return saved && saved->notes[pipeline::launcher_note] == launcher_job();
}
