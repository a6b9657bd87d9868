#include "checkpoint/folder.hpp"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstdio>

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "troupe/tensor/checksum.hpp"
#include "troupe/tensor/creation.hpp"

namespace troupe::pipeline {
namespace {

namespace fs = std::filesystem;

constexpr auto manifest_file = "manifest.json";
constexpr auto tensors_file = "tensors.bin";
constexpr std::string_view step_prefix = "step-";
constexpr std::string_view draft_suffix = ".part";

fs::path checkpoint_path(const fs::path& folder, int64_t steps) {
  return folder / fmt::format("{}{:08}", step_prefix, steps);
}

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

/// Returns where each entry begins.
std::vector<int64_t> verify(const InputFile& file, const CheckpointManifest& manifest) {
  std::vector<std::byte> buffer(1 << 20);
  std::vector<int64_t> starts;
  int64_t position = 0;
  for (const auto& [item, expected] : manifest.entries) {
    starts.push_back(position);
    Checksum checksum;
    for (int64_t left = item.bytes(); left > 0;) {
      const auto chunk = std::span(buffer).first(std::min(left, std::ssize(buffer)));
      file.read(position, chunk);
      checksum.add(chunk);
      position += std::ssize(chunk);
      left -= std::ssize(chunk);
    }
    if (checksum.text() != expected) throw Error("'{}' does not match its checksum", item.name);
  }
  return starts;
}

Checkpoint open_checkpoint(const fs::path& folder, int64_t steps) {
  const fs::path path = checkpoint_path(folder, steps);
  Checkpoint checkpoint{path, read_manifest(path), {.steps = steps}};
  const CheckpointManifest& manifest = checkpoint.manifest;
  if (manifest.steps != steps) throw Error("it holds step {}", manifest.steps);
  const auto file = std::make_shared<const InputFile>(checkpoint.path / tensors_file);
  State& state = checkpoint.state;
  for (const auto& entry : manifest.entries) state.items.push_back(entry.item);
  state.read = [file, items = state.items, starts = verify(*file, manifest)](size_t item) {
    const Tensor x = empty(items[item].shape, items[item].dtype);
    file->read(starts[item], std::span(x.raw_data(), x.bytes()));
    return x;
  };
  return checkpoint;
}

/// Removes a draft when the scope ends, unless it has been renamed.
struct Draft {
  explicit Draft(fs::path path) : path(std::move(path)) {}
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  fs::path path;
};

}  // namespace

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

fs::path CheckpointFolder::path_of(int64_t steps) const { return checkpoint_path(path_, steps); }

std::vector<int64_t> CheckpointFolder::list() const { return steps_in(path_); }

int64_t CheckpointFolder::room() const {
  auto bytes = static_cast<int64_t>(fs::space(path_).available);
  for (const int64_t steps : list()) {
    std::error_code error;
    const uintmax_t size = fs::file_size(path_of(steps) / tensors_file, error);
    if (!error) bytes += static_cast<int64_t>(size);
  }
  return bytes;
}

Checkpoint CheckpointFolder::open(int64_t steps) const { return open_checkpoint(path_, steps); }

void CheckpointFolder::write(CheckpointManifest manifest, Download& download) const try {
  const fs::path target = path_of(manifest.steps = download.steps());
  const Draft draft(draft_of(target));
  fs::create_directory(draft.path);

  AtomicFile tensors(draft.path / tensors_file);
  for (size_t i = 0; const StateItem& item : download.items()) {
    Checksum checksum;
    download.read(i++, [&](const Tensor& chunk) {
      const std::span bytes(chunk.raw_data(), chunk.bytes());
      checksum.add(bytes);
      tensors.write(bytes);
    });
    manifest.entries.push_back({item, checksum.text()});
  }
  tensors.commit();
  AtomicFile file(draft.path / manifest_file);
  file.write(manifest.text());
  file.commit();

  // One of the same step changes places with the draft, so that there is no moment without either.
  if (::renameat2(AT_FDCWD, draft.path.c_str(), AT_FDCWD, target.c_str(), RENAME_EXCHANGE) != 0) {
    fs::remove_all(target);
    fs::rename(draft.path, target);
  }
  ::fsync(lock_.get());
} catch (const fs::filesystem_error& error) {
  throw Error("cannot write {}: {}", error.path1().string(), error.code().message());
}

void CheckpointFolder::remove_all_but(const std::vector<int64_t>& kept) const try {
  for (const int64_t steps : list()) {
    if (std::ranges::count(kept, steps) > 0) continue;
    const Draft doomed(draft_of(path_of(steps)));
    fs::rename(path_of(steps), doomed.path);
  }
} catch (const fs::filesystem_error& error) {
  throw Error("cannot remove {}: {}", error.path1().string(), error.code().message());
}

}  // namespace troupe::pipeline

std::optional<troupe::CheckpointSummary> troupe::peek_checkpoint(
    const std::filesystem::path& folder) {
  for (const int64_t steps : pipeline::steps_in(folder)) try {
      const auto manifest = pipeline::read_manifest(pipeline::checkpoint_path(folder, steps));
      return CheckpointSummary{manifest.steps, manifest.rounding, manifest.notes,
                               manifest.identity};
    } catch (const Error&) {
      continue;  // Resuming will report it.
    }
  return std::nullopt;
}

troupe::Weights troupe::checkpoint_weights(const std::filesystem::path& folder) {
  for (const int64_t steps : pipeline::steps_in(folder)) try {
      const pipeline::State state = pipeline::open_checkpoint(folder, steps).state;
      const auto read = std::make_shared<decltype(state.read)>(state.read);
      Weights weights;
      for (size_t i = 0; i < state.items.size(); ++i) {
        const pipeline::StateItem& item = state.items[i];
        if (!item.slot.empty()) continue;
        weights[item.name] = {item.shape, item.dtype, [read, i] { return (*read)(i); }};
      }
      return weights;
    } catch (const Error&) {
      continue;  // Resuming will report it.
    }
  return {};
}
