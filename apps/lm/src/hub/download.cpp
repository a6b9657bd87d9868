#include "hub/download.hpp"

#include <array>
#include <cerrno>
#include <thread>

#include <fcntl.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <unistd.h>

#include "troupe/tensor/file.hpp"

namespace troupe::lm {
namespace {

namespace fs = std::filesystem;

constexpr size_t sha256_bytes = 32;

[[noreturn]] void fail_to_cache(const fs::path& path) {
  const int code = errno;
  throw Error("cannot write {}: {}", path.string(), system_message(code));
}

Descriptor open_to_write(const fs::path& path) {
  fs::create_directories(path.parent_path());
  Descriptor file(::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
  if (!file) fail_to_cache(path);
  return file;
}

std::string sha256_of(const fs::path& path) {
  constexpr int64_t piece = 1 << 20;
  const InputFile file(path);
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> sum(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  EVP_DigestInit(sum.get(), EVP_sha256());
  for (int64_t position = 0; position < file.size(); position += piece) {
    const std::string bytes = file.read(position, std::min(piece, file.size() - position));
    EVP_DigestUpdate(sum.get(), bytes.data(), bytes.size());
  }
  std::array<uint8_t, sha256_bytes> digest{};
  EVP_DigestFinal(sum.get(), digest.data(), nullptr);
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

/// Downloads the rest of the file into `draft`. Only attempts that make no progress count toward
/// giving up.
void complete(HttpClient& http, const Hub& hub, const RemoteFile& file, const fs::path& draft) {
  constexpr int most_failures = 4;
  const Descriptor out = open_to_write(draft);
  int64_t done = ::lseek(out.get(), 0, SEEK_END);
  const auto store = [&](int64_t position, std::string_view bytes) {
    if (position + std::ssize(bytes) > file.size) {
      throw Error("{} is longer than the {} bytes that the Hub declared", file.url, file.size);
    }
    errno = ENOSPC;  // What a short write means.
    if (::pwrite(out.get(), bytes.data(), bytes.size(), position) != std::ssize(bytes)) {
      fail_to_cache(draft);
    }
    done = std::max(done, position + std::ssize(bytes));
    if (hub.on_progress && done < file.size) hub.on_progress(file.name, done, file.size);
  };
  for (int failures = 0; done < file.size;) {
    const int64_t before = done;
    try {
      const int status = http.get(file.url, done, hub.stall_timeout, store);
      if (status >= 300) throw Error("cannot fetch {}: the status is {}", file.url, status);
      if (done < file.size) throw TransferError("{} ends after {} bytes", file.url, done);
    } catch (const TransferError& error) {
      failures = done > before ? 0 : failures + 1;
      if (failures == most_failures) {
        throw Error("{}; run the command again to go on from byte {}", error.what(), done);
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(250 * failures * failures));
    }
  }
  if (::fsync(out.get()) != 0) fail_to_cache(draft);
}

}  // namespace

void download(HttpClient& http, const Hub& hub, const RemoteFile& file, const fs::path& blob,
              const fs::path& lock) {
  const Descriptor held = open_to_write(lock);
  ::flock(held.get(), LOCK_EX);  // Some network file systems have no locks, and must do without.
  if (fs::exists(blob)) return;

  const fs::path draft = blob.string() + ".incomplete";
  complete(http, hub, file, draft);
  if (static_cast<int64_t>(fs::file_size(draft)) != file.size ||
      (file.etag.size() == 2 * sha256_bytes && sha256_of(draft) != file.etag)) {
    fs::remove(draft);
    throw Error("{} arrived damaged: its checksum is wrong; run the command again", file.url);
  }
  fs::rename(draft, blob);
  if (hub.on_progress) hub.on_progress(file.name, file.size, file.size);
}

}  // namespace troupe::lm
