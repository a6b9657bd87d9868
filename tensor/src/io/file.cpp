#include "troupe/tensor/file.hpp"

#include <algorithm>
#include <cerrno>
#include <random>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "troupe/tensor/error.hpp"

namespace troupe {
namespace {

[[noreturn]] void fail_truncated(const std::filesystem::path& path, int64_t position) {
  throw InputError("{} is truncated: it has no byte {}", path.string(), position);
}

bool is_draft_of(const std::filesystem::path& draft, const std::filesystem::path& path) {
  const std::string tag = draft.stem().extension();
  return draft.extension() == ".part" && draft.stem().stem() == path.filename() &&
         tag.size() == 9 && tag.find_first_not_of("0123456789abcdef", 1) == std::string::npos;
}

}  // namespace

Descriptor::~Descriptor() {
  if (fd_ >= 0) ::close(fd_);
}

bool Descriptor::write(std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::write(fd_, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) bytes = bytes.subspan(count);
  }
  return true;
}

// O_NONBLOCK keeps a named pipe from hanging the open.
InputFile::InputFile(std::filesystem::path path)
    : path_(std::move(path)), fd_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status{};
  if (!fd_ || ::fstat(fd_.get(), &status) != 0) {
    throw InputError("cannot read {}: {}", path_.string(), system_message(errno));
  }
  if (!S_ISREG(status.st_mode)) {
    throw InputError("cannot read {}: it is {}, not a file", path_.string(),
                     S_ISDIR(status.st_mode) ? "a folder" : "a pipe or a device");
  }
  size_ = status.st_size;
}

void InputFile::read(int64_t position, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t count = ::pread(fd_.get(), into.data(), into.size(), position);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw InputError("cannot read {}: {}", path_.string(), system_message(errno));
    if (count == 0) fail_truncated(path_, position);
    position += count;
    into = into.subspan(count);
  }
}

std::string InputFile::read(int64_t position, int64_t bytes) const {
  if (position < 0 || bytes < 0) {
    throw InputError("cannot read {} bytes of {} from byte {}", bytes, path_.string(), position);
  }
  // Before allocating, since the count often comes from the file itself.
  if (bytes > size_ - position) fail_truncated(path_, std::max(position, size_));
  std::string text(bytes, '\0');
  read(position, std::as_writable_bytes(std::span(text)));
  return text;
}

// The draft is beside the target, because a rename is atomic only within one file system.
AtomicFile::AtomicFile(std::filesystem::path path, unsigned mode)
    : path_(std::move(path)),
      draft_(fmt::format("{}.{:08x}.part", path_.string(), std::random_device()())) {
  remove_drafts(path_);
  // The lock tells other processes that the draft is in use. Another process may remove the draft
  // between `open` and `flock`, so the loop creates it again.
  std::error_code ignored;
  do {
    fd_ = Descriptor(::open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
    if (!fd_) fail();
  } while (::flock(fd_.get(), LOCK_EX) == 0 && !exists(draft_, ignored));
}

void AtomicFile::remove_drafts(const std::filesystem::path& path) {
  std::error_code ignored;
  const std::filesystem::path folder = absolute(path, ignored).parent_path();
  for (const std::filesystem::path& draft : std::filesystem::directory_iterator(folder, ignored)) {
    if (!is_draft_of(draft, path)) continue;
    const Descriptor fd(::open(draft.c_str(), O_WRONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
    if (fd && ::flock(fd.get(), LOCK_EX | LOCK_NB) == 0) ::unlink(draft.c_str());
  }
}

AtomicFile::~AtomicFile() {
  if (fd_) ::unlink(draft_.c_str());
}

void AtomicFile::write(std::span<const std::byte> bytes) {
  if (!fd_.write(bytes)) fail();
}

void AtomicFile::sync() {
  if (::fsync(fd_.get()) != 0) fail();
}

void AtomicFile::commit() {
  sync();
  if (::rename(draft_.c_str(), path_.c_str()) != 0) fail();
  fd_ = Descriptor();
  const auto folder = std::filesystem::absolute(path_).parent_path();
  // The new name lasts through a power cut only once its folder is synced too.
  if (const Descriptor fd(::open(folder.c_str(), O_RDONLY | O_CLOEXEC)); fd) ::fsync(fd.get());
}

void expect_writable(const std::filesystem::path& path) try {
  if (std::error_code ignored; is_directory(path, ignored)) {
    throw Error("cannot write {}: it is a folder", path.string());
  }
  const AtomicFile trial(path);
} catch (const Error& error) {
  throw InputError(error.what());
}

void AtomicFile::fail() const {
  const int code = errno;
  throw Error("cannot write {}: {}", path_.string(), system_message(code));
}

}  // namespace troupe
