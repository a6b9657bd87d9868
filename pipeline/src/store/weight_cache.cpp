// A file has the length of an encoded `MemoryLayout`, that layout, the tensor's bytes, and a
// checksum of the file's name and all that.

#include "store/weight_cache.hpp"

#include <algorithm>
#include <cstdlib>

#include "troupe/tensor/checksum.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe::pipeline {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view weight_suffix = ".weight";
constexpr int64_t checksum_length = 16;

fs::path default_cache_folder() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return fs::path(value == nullptr ? "" : value);
  };
  fs::path base = variable("XDG_CACHE_HOME");
  if (!base.is_absolute()) base = variable("HOME") / ".cache";
  return base.is_absolute() ? base / "troupe" / "weights" : fs::path();
}

/// Calls `visit(position, buffer)` for each piece of so many bytes.
void in_buffers(int64_t bytes, const auto& visit) {
  std::vector<std::byte> buffer(std::min<int64_t>(bytes, 1 << 20));
  for (int64_t position = 0; position < bytes; position += std::ssize(buffer)) {
    visit(position, std::span(buffer).first(std::min(bytes - position, std::ssize(buffer))));
  }
}

KeptPtr read_weight_file(const fs::path& path) {
  const InputFile file(path);
  const auto length = decode<uint32_t>({file.read(0, sizeof(uint32_t))});
  const std::string header = file.read(0, int64_t{sizeof length} + length);
  const auto layout = decode<MemoryLayout>({header.substr(sizeof length)});
  const bool is_sound = std::ranges::all_of(layout.slots, [&](const MemoryLayout::Slot& slot) {
    const auto is_small = [&](int64_t size) { return size >= 0 && size <= INT32_MAX; };
    return slot.dtype <= DType::q4 && slot.shape.size() == slot.strides.size() &&
           std::ranges::all_of(slot.shape, is_small) && std::ranges::all_of(slot.strides, is_small);
  });
  if (!is_sound || std::ssize(header) + layout.bytes() + checksum_length != file.size()) {
    throw Error("its size is wrong");
  }
  auto weight = std::make_shared<KeptTensor>(layout);
  Checksum checksum;
  checksum.add(path.filename().native()).add(header);
  in_buffers(layout.bytes(), [&](int64_t position, std::span<std::byte> buffer) {
    file.read(std::ssize(header) + position, buffer);
    checksum.add(buffer);
    weight->write(position, buffer);
  });
  if (checksum.text() != file.read(file.size() - checksum_length, checksum_length)) {
    throw Error("it does not match its checksum");
  }
  return weight;
}

std::string header_of(const KeptTensor& weight) {
  const std::string layout = encode(weight.layout()).body;
  return encode(static_cast<uint32_t>(layout.size())).body + layout;
}

void write_weight_file(const fs::path& path, const KeptTensor& weight) {
  const std::string header = header_of(weight);
  AtomicFile file(path, 0600);
  Checksum checksum;
  checksum.add(path.filename().native()).add(header);
  file.write(header);
  in_buffers(weight.layout().bytes(), [&](int64_t position, std::span<std::byte> buffer) {
    weight.read(position, buffer);
    checksum.add(buffer);
    file.write(buffer);
  });
  file.write(checksum.text());
  file.commit();
}

}  // namespace

WeightCache::WeightCache(const fs::path& folder, int64_t most_bytes)
    : folder_(folder.empty() ? default_cache_folder() : folder),
      most_bytes_(folder_.empty() ? 0 : most_bytes) {}

fs::path WeightCache::path_of(uint64_t origin) const {
  return folder_ / fmt::format("{:016x}{}", origin, weight_suffix);
}

KeptPtr WeightCache::unwritten(uint64_t origin) const {
  const std::scoped_lock lock(mutex_);
  const auto found = unwritten_.find(origin);
  return found == unwritten_.end() ? nullptr : found->second;
}

bool WeightCache::contains(uint64_t origin) const {
  std::error_code ignored;
  return most_bytes_ > 0 && (unwritten(origin) || fs::exists(path_of(origin), ignored));
}

KeptPtr WeightCache::read(uint64_t origin) const {
  if (!contains(origin)) return nullptr;
  if (KeptPtr weight = unwritten(origin)) return weight;
  std::error_code ignored;
  try {
    fs::last_write_time(path_of(origin), fs::file_time_type::clock::now(), ignored);
    return read_weight_file(path_of(origin));
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error&) {
    fs::remove(path_of(origin), ignored);
    return nullptr;
  }
}

bool WeightCache::add(uint64_t origin, KeptPtr weight) {
  if (weight->layout().bytes() >= most_bytes_ || contains(origin)) return false;
  const std::scoped_lock lock(mutex_);
  return unwritten_.emplace(origin, std::move(weight)).second;
}

void WeightCache::write(uint64_t origin) {
  try {
    const KeptPtr weight = unwritten(origin);
    if (fs::create_directories(folder_)) fs::permissions(folder_, fs::perms::owner_all);
    if (make_room(std::ssize(header_of(*weight)) + weight->layout().bytes() + checksum_length)) {
      write_weight_file(path_of(origin), *weight);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The next job is sent this weight again.
  }
  const std::scoped_lock lock(mutex_);
  unwritten_.erase(origin);
}

// The cache takes at most half of the room that the disk would have without it. A killed process's
// drafts count, and go, as weights do.
bool WeightCache::make_room(int64_t bytes) const {
  std::multimap<fs::file_time_type, std::pair<fs::path, int64_t>> files;
  int64_t used = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
    std::error_code gone;
    const auto size = static_cast<int64_t>(entry.file_size(gone));
    if (gone || entry.path().filename().native().find(weight_suffix) != 16) continue;
    files.insert({entry.last_write_time(gone), {entry.path(), size}});
    used += size;
  }
  const auto free = static_cast<int64_t>(fs::space(folder_).available);
  const int64_t limit = std::min(most_bytes_, (free + used) / 2);
  if (bytes > limit) return false;
  for (auto oldest = files.begin(); used + bytes > limit; ++oldest) {
    fs::remove(oldest->second.first);
    used -= oldest->second.second;
  }
  return true;
}

}  // namespace troupe::pipeline
