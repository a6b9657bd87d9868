#include "checkpoint/folder.hpp"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdio>
#include <map>

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "troupe/tensor/checksum.hpp"
#include "troupe/tensor/lazy_rows.hpp"

namespace troupe::pipeline {
namespace {

namespace fs = std::filesystem;

constexpr auto manifest_file = "manifest.json";
constexpr auto tensors_file = "tensors.bin";
constexpr std::string_view step_prefix = "step-";
constexpr std::string_view draft_suffix = ".part";

fs::path draft_of(fs::path checkpoint) { return checkpoint += draft_suffix; }

/// The steps of the names that are a checkpoint's and then `suffix`, the newest first.
std::vector<int64_t> steps_in(const fs::path& folder, std::string_view suffix = "") {
  std::vector<int64_t> found;
  std::error_code ignored;
  for (const fs::path& path : fs::directory_iterator(folder, ignored)) {
    const std::string name = path.filename();
    int64_t steps = -1;
    if (name.starts_with(step_prefix)) {
      std::from_chars(name.data() + step_prefix.size(), name.data() + name.size(), steps);
    }
    if (steps >= 0 && path == checkpoint_path(folder, steps).concat(suffix)) found.push_back(steps);
  }
  std::ranges::sort(found, std::greater());
  return found;
}

CheckpointManifest read_manifest(const fs::path& checkpoint) {
  const InputFile file(checkpoint / manifest_file);
  if (file.size() > CheckpointManifest::max_bytes) {
    throw Error("its manifest is over the limit of {} MiB", CheckpointManifest::max_bytes >> 20);
  }
  return CheckpointManifest::parse(file.read(0, file.size()));
}

void verify(const InputFile& file, int64_t position, const CheckpointManifest::Entry& entry) {
  std::vector<std::byte> buffer(std::min<int64_t>(entry.item.bytes(), 1 << 20));
  Checksum checksum;
  for (int64_t left = entry.item.bytes(); left > 0;) {
    const auto chunk = std::span(buffer).first(std::min(left, std::ssize(buffer)));
    file.read(position, chunk);
    checksum.add(chunk);
    position += std::ssize(chunk);
    left -= std::ssize(chunk);
  }
  if (checksum.text() != entry.checksum) {
    throw Error("'{}' does not match its checksum", entry.item.name);
  }
}

Checkpoint open_checkpoint(const fs::path& folder, int64_t steps) {
  const fs::path path = checkpoint_path(folder, steps);
  const CheckpointManifest manifest = read_manifest(path);
  if (manifest.steps != steps) throw Error("it holds step {}", manifest.steps);
  Checkpoint checkpoint{path, manifest};
  std::map<std::string, std::pair<std::shared_ptr<const InputFile>, int64_t>> files;
  for (const CheckpointManifest::Entry& entry : manifest.entries) {
    auto& [file, position] = files[entry.shard];
    const fs::path name = path / (entry.shard.empty() ? tensors_file : entry.shard);
    if (!file) file = std::make_shared<const InputFile>(name);
    verify(*file, position, entry);
    checkpoint.tensors.push_back(lazy_rows(entry.item.shape, entry.item.dtype, file, position));
    checkpoint.spans.push_back({absolute(name), position, entry.checksum});
    position += entry.item.bytes();
  }
  return checkpoint;
}

}  // namespace

fs::path checkpoint_path(const fs::path& folder, int64_t steps) {
  return folder / fmt::format("{}{:08}", step_prefix, steps);
}

fs::path draft_path(const fs::path& folder, int64_t steps) {
  return draft_of(checkpoint_path(folder, steps));
}

std::optional<Checkpoint> newest_checkpoint(const fs::path& folder) {
  for (const int64_t steps : steps_in(folder)) try {
      return open_checkpoint(folder, steps);
    } catch (const Error&) {
      continue;  // Resuming will report it.
    }
  return std::nullopt;
}

PipeEvent damage_warning(const fs::path& folder, int64_t steps, const std::string& cause) {
  return {PipeEvent::Kind::warning, steps,
          fmt::format("the checkpoint {} is damaged, and is passed over: {}",
                      checkpoint_path(folder, steps).string(), cause)};
}

CheckpointFolder::CheckpointFolder(fs::path path) : path_(std::move(path)) {
  std::error_code error;
  fs::create_directories(path_, error);
  lock_ = Descriptor(::open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!lock_ || ::access(path_.c_str(), W_OK) != 0) {
    throw InputError("cannot keep checkpoints in {}: {}", path_.string(),
                     error ? error.message() : system_message(errno));
  }
  // Some network file systems have no locks, which is no reason to refuse them.
  if (::flock(lock_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw InputError("another run is writing checkpoints to {}", path_.string());
  }
  for (const int64_t steps : steps_in(path_, draft_suffix))
    fs::remove_all(draft_of(path_of(steps)));
}

std::vector<int64_t> CheckpointFolder::list() const { return steps_in(path_); }

int64_t CheckpointFolder::room() const {
  auto bytes = static_cast<int64_t>(fs::space(path_).available);
  for (const int64_t steps : list()) {
    std::error_code error;
    for (const fs::directory_entry& file : fs::directory_iterator(path_of(steps), error)) {
      const uintmax_t size = file.file_size(error);
      if (!error) bytes += static_cast<int64_t>(size);
    }
  }
  return bytes;
}

Checkpoint CheckpointFolder::open(int64_t steps) const { return open_checkpoint(path_, steps); }

void CheckpointFolder::sync() const { ::fsync(lock_.get()); }

void CheckpointFolder::remove_all_but(const std::vector<int64_t>& kept) const try {
  for (const int64_t steps : list()) {
    if (std::ranges::count(kept, steps) > 0) continue;
    const RemovedAtEnd doomed(draft_of(path_of(steps)));
    fs::rename(path_of(steps), doomed.path);
  }
} catch (const fs::filesystem_error& error) {
  throw Error("cannot remove {}: {}", error.path1().string(), error.code().message());
}

CheckpointDraft::CheckpointDraft(const CheckpointFolder& folder, CheckpointManifest manifest,
                                 const std::vector<std::string>& shards)
    : folder_(&folder),
      manifest_(std::move(manifest)),
      draft_(draft_path(folder.path(), steps())),
      unused_shards_(shards.begin(), shards.end()) {
  fs::create_directory(draft_.path);
  tensors_.emplace(draft_.path / tensors_file);
  for (const std::string& shard : shards) {
    const fs::path path = draft_.path / shard;
    if (Descriptor(::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666))) continue;
    throw Error("cannot write {}: {}", path.string(), system_message(errno));
  }
}

void CheckpointDraft::add(const AddShard& shard) {
  int64_t bytes = 0;
  for (size_t i = 0; i < shard.items.size(); ++i) {
    CheckpointManifest::Entry& entry = manifest_.entries.at(shard.items[i]);
    entry.checksum = shard.checksums.at(i);
    entry.shard = shard.file;
    bytes += entry.item.bytes();
  }
  if (const InputFile file(draft_.path / shard.file); file.size() != bytes) {
    throw Error("a node has written {} bytes to {}, and the driver sees {}", bytes,
                file.path().string(), file.size());
  }
  unused_shards_.erase(shard.file);
}

void CheckpointDraft::append(const Tensor& elements) {
  close_full_entries();
  const std::span bytes(elements.raw_data(), elements.bytes());
  checksum_.add(bytes);
  tensors_->write(bytes);
  entry_bytes_ += elements.bytes();
}

void CheckpointDraft::close_full_entries() {
  auto& entries = manifest_.entries;
  for (; entry_ < entries.size(); ++entry_) {
    if (!entries[entry_].shard.empty()) continue;
    if (entry_bytes_ < entries[entry_].item.bytes()) return;
    entries[entry_].checksum = std::exchange(checksum_, {}).text();
    entry_bytes_ = 0;
  }
}

void CheckpointDraft::publish() {
  close_full_entries();
  for (const std::string& shard : unused_shards_) fs::remove(draft_.path / shard);
  tensors_->commit();
  AtomicFile file(draft_.path / manifest_file);
  file.write(manifest_.text());
  file.commit();

  // A checkpoint of the same step changes places with the draft, so there is always one of the two.
  const fs::path target = folder_->path_of(steps());
  if (::renameat2(AT_FDCWD, draft_.path.c_str(), AT_FDCWD, target.c_str(), RENAME_EXCHANGE) != 0) {
    fs::remove_all(target);
    fs::rename(draft_.path, target);
  }
  folder_->sync();
}

}  // namespace troupe::pipeline

std::optional<troupe::CheckpointSummary> troupe::peek_checkpoint(
    const std::filesystem::path& folder) {
  for (const int64_t steps : pipeline::steps_in(folder)) try {
      const auto manifest = pipeline::read_manifest(pipeline::checkpoint_path(folder, steps));
      CheckpointSummary summary{manifest.steps, manifest.rounding, manifest.notes,
                                manifest.identity, manifest.source};
      summary.sourced.reserve(manifest.sourced.size());
      for (const auto& entry : manifest.sourced) summary.sourced.push_back(entry.item.name);
      return summary;
    } catch (const Error&) {
      continue;  // Resuming will report it.
    }
  return std::nullopt;
}
