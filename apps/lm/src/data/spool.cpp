#include "data/spool.hpp"

#include <algorithm>
#include <cerrno>
#include <cstdlib>

#include <fcntl.h>
#include <unistd.h>

namespace troupe::lm {
namespace {

/// Prefers /var/tmp, because /tmp is often held in memory.
std::string spool_folder() {
  const char* chosen = std::getenv("TMPDIR");
  if (chosen != nullptr && *chosen != '\0') return chosen;
  return ::access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp";
}

[[noreturn]] void fail_to_spool(int code) {
  throw Error("cannot keep the tokens in {}: {}; set TMPDIR to another folder", spool_folder(),
              system_message(code));
}

}  // namespace

void Spool::append(std::span<const std::byte> bytes) {
  constexpr size_t most_buffered = 1 << 20;
  buffer_.insert(buffer_.end(), bytes.begin(), bytes.end());
  if (buffer_.size() >= most_buffered) flush();
}

void Spool::flush() {
  if (!file_) {
    std::string name = spool_folder() + "/troupe-tokens-XXXXXX";
    file_ = Descriptor(::mkostemp(name.data(), O_CLOEXEC));
    if (!file_) fail_to_spool(errno);
    ::unlink(name.c_str());
  }
  for (auto bytes = std::as_bytes(std::span(buffer_)); !bytes.empty();) {
    const ssize_t count = ::write(file_.get(), bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) fail_to_spool(errno);
    if (count > 0) bytes = bytes.subspan(count);
  }
  buffer_.clear();
}

std::shared_ptr<const InputFile> Spool::finish() {
  if (!file_ && buffer_.empty()) return nullptr;
  flush();
  const Descriptor written = std::move(file_);
  return std::make_shared<const InputFile>(fmt::format("/proc/self/fd/{}", written.get()));
}

void TokenSpool::append(const Ids& ids) {
  std::vector<int32_t> narrow(ids.size());
  std::ranges::transform(ids, narrow.begin(), [](int64_t id) { return static_cast<int32_t>(id); });
  spool_.append(std::as_bytes(std::span(narrow)));
  size_ += std::ssize(ids);
}

Tokens TokenSpool::finish() {
  return {"the tokens", std::exchange(size_, 0),
          [file = spool_.finish()](int64_t first, std::span<int64_t> ids) {
            std::vector<int32_t> stored(ids.size());
            file->read(first * int64_t{sizeof(int32_t)}, std::as_writable_bytes(std::span(stored)));
            std::ranges::copy(stored, ids.begin());
          }};
}

}  // namespace troupe::lm
