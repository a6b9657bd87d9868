#include "hub/download.hpp"

#include <cerrno>

#include <fcntl.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <unistd.h>

#include "hub/retries.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe::lm {
namespace {

namespace fs = std::filesystem;

constexpr size_t sha256_bytes = 32;

[[noreturn]] void fail_to_cache(const fs::path& path) {
  throw fs::filesystem_error("cannot write", path, {errno, std::generic_category()});
}

// In a shared cache, another user may own a lock or a draft, and let others only read it.

Descriptor take_lock(const fs::path& path) {
  fs::create_directories(path.parent_path());
  Descriptor file(::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  if (!file) file = Descriptor(::open(path.c_str(), O_RDONLY | O_CREAT | O_CLOEXEC, 0666));
  if (!file) fail_to_cache(path);
  ::flock(file.get(), LOCK_EX);  // Some network file systems have no locks, and must do without.
  return file;
}

Descriptor open_draft(const fs::path& path) {
  fs::create_directories(path.parent_path());
  if (::access(path.c_str(), W_OK) != 0) fs::remove(path);
  Descriptor file(::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  if (!file) fail_to_cache(path);
  return file;
}

std::string digest_of(const fs::path& path, const EVP_MD* method, std::string_view header = "") {
  constexpr int64_t piece = 1 << 20;
  const InputFile file(path);
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> sum(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  EVP_DigestInit(sum.get(), method);
  EVP_DigestUpdate(sum.get(), header.data(), header.size());
  for (int64_t position = 0; position < file.size(); position += piece) {
    const std::string bytes = file.read(position, std::min(piece, file.size() - position));
    EVP_DigestUpdate(sum.get(), bytes.data(), bytes.size());
  }
  std::vector<uint8_t> digest(EVP_MD_get_size(method));
  EVP_DigestFinal(sum.get(), digest.data(), nullptr);
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

/// A body without a length or chunks may have broken off unnoticed. A small file's ETag tells,
/// since it is the file's name in Git.
bool may_be_whole(const HttpClient& http, const RemoteFile& file, const fs::path& draft) {
  constexpr size_t sha1_bytes = 20;
  if (http.header("content-length") || http.header("transfer-encoding")) return true;
  const std::string header = fmt::format("blob {}", fs::file_size(draft)) + '\0';
  return file.etag.size() != 2 * sha1_bytes || digest_of(draft, EVP_sha1(), header) == file.etag;
}

/// Downloads the rest of the file into `draft`, or all of it if its size is not known.
void complete(HttpClient& http, const Hub& hub, const RemoteFile& file, const fs::path& draft) {
  const Descriptor out = open_draft(draft);
  const int64_t size = file.size.value_or(INT64_MAX);
  int64_t done = ::lseek(out.get(), 0, SEEK_END);
  const auto store = [&](int64_t position, std::string_view bytes) {
    if (position + std::ssize(bytes) > size) {
      throw Error("{} is longer than the {} bytes that the Hub declared", file.url, size);
    }
    errno = ENOSPC;  // What a short write means.
    if (::pwrite(out.get(), bytes.data(), bytes.size(), position) != std::ssize(bytes)) {
      fail_to_cache(draft);
    }
    done = std::max(done, position + std::ssize(bytes));
    if (hub.on_progress && file.size && done < size) hub.on_progress(file.name, done, size);
  };
  for (Retries retries(hub); done < size;) {
    if (!file.size) done = 0;
    if (::ftruncate(out.get(), done) != 0) fail_to_cache(draft);
    try {
      const int status = http.get(file.url, done, hub.stall_timeout, store);
      if (status >= 300)
        throw DownloadFailed("cannot fetch {}: the status is {}", file.url, status);
      if (!file.size && may_be_whole(http, file, draft)) break;
      if (done < size) throw TransferError("{} ends after {} bytes", file.url, done);
    } catch (const TransferError& error) {
      if (retries.wait_after(error, file.size ? done : 0)) continue;
      throw DownloadFailed("{}; run the command again to go on from byte {}", error.what(), done);
    }
  }
  if (::fsync(out.get()) != 0) fail_to_cache(draft);
}

}  // namespace

void download(HttpClient& http, const Hub& hub, const RemoteFile& file, const fs::path& blob,
              const fs::path& lock) {
  if (fs::exists(blob)) return;
  const Descriptor held = take_lock(lock);
  if (fs::exists(blob)) return;

  const fs::path draft = blob.string() + ".incomplete";
  complete(http, hub, file, draft);
  const auto size = static_cast<int64_t>(fs::file_size(draft));
  if (size != file.size.value_or(size) ||
      (file.etag.size() == 2 * sha256_bytes && digest_of(draft, EVP_sha256()) != file.etag)) {
    fs::remove(draft);
    throw Error("{} arrived damaged: its checksum is wrong; run the command again", file.url);
  }
  fs::rename(draft, blob);
  if (hub.on_progress) hub.on_progress(file.name, size, size);
}

}  // namespace troupe::lm
