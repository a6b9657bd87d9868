#include "text/decompressor.hpp"

#include <algorithm>
#include <array>
#include <exception>
#include <memory>
#include <new>

#include <archive.h>
#include <zlib.h>

#include "troupe/tensor/error.hpp"

namespace troupe::lm {
namespace {

constexpr int64_t file_piece_bytes = 1 << 16;

/// A file's bytes as they are stored.
class StoredBytes {
 public:
  explicit StoredBytes(InputFile file) : file_(std::move(file)) {}

  std::string read() {
    const int64_t count = std::min(file_piece_bytes, file_.size() - position_);
    return file_.read(std::exchange(position_, position_ + count), count);
  }

  const InputFile& file() const { return file_; }

 private:
  InputFile file_;
  int64_t position_ = 0;
};

[[noreturn]] void fail_damaged(const InputFile& file, std::string_view compression,
                               const char* cause) {
  throw InputError(
      "{} is compressed with {}, but is truncated or damaged ({}); download or compress it again",
      file.path().string(), compression, cause == nullptr ? "it ends too soon" : cause);
}

/// Calls zlib itself, because libarchive skips gzip's checksum and so lets damaged text through.
class GzipBytes {
 public:
  explicit GzipBytes(InputFile file) : stored_(std::move(file)) {
    constexpr int expect_gzip_header = 16;
    if (inflateInit2(&stream_, MAX_WBITS + expect_gzip_header) != Z_OK) throw std::bad_alloc();
  }
  GzipBytes(const GzipBytes&) = delete;
  GzipBytes& operator=(const GzipBytes&) = delete;
  ~GzipBytes() { inflateEnd(&stream_); }

  std::string read() {
    std::string piece(file_piece_bytes, '\0');
    stream_.next_out = reinterpret_cast<Bytef*>(piece.data());
    stream_.avail_out = piece.size();
    while (stream_.avail_out > 0) {
      if (stream_.avail_in == 0) refill();
      if (member_has_ended_ && stream_.avail_in == 0) break;
      if (member_has_ended_) inflateReset(&stream_);
      const int status = inflate(&stream_, Z_NO_FLUSH);
      member_has_ended_ = status == Z_STREAM_END;
      if (status != Z_OK && !member_has_ended_) fail_damaged(stored_.file(), "gzip", stream_.msg);
    }
    piece.resize(piece.size() - stream_.avail_out);
    return piece;
  }

 private:
  void refill() {
    input_ = stored_.read();
    stream_.next_in = reinterpret_cast<Bytef*>(input_.data());
    stream_.avail_in = input_.size();
  }

  StoredBytes stored_;
  std::string input_;
  z_stream stream_{};
  bool member_has_ended_ = false;
};

/// zstd, xz and bzip2.
class LibarchiveBytes {
 public:
  LibarchiveBytes(InputFile file, std::string_view compression)
      : stored_(std::move(file)), compression_(compression) {
    if (!archive_) throw std::bad_alloc();
    for (const auto support : {archive_read_support_filter_zstd, archive_read_support_filter_xz,
                               archive_read_support_filter_bzip2}) {
      // With anything less than ARCHIVE_OK, libarchive would start an outside program.
      if (support(archive_.get()) == ARCHIVE_OK) continue;
      throw Error("cannot read {}: this system's libarchive was built without zstd, xz or bzip2",
                  stored_.file().path().string());
    }
    archive_read_support_format_raw(archive_.get());
    archive_read_support_format_empty(archive_.get());
    if (archive_read_open(archive_.get(), this, nullptr, supply, nullptr) != ARCHIVE_OK) fail();
    if (archive_filter_code(archive_.get(), 0) == ARCHIVE_FILTER_NONE) fail();
    archive_entry* entry = nullptr;
    const int status = archive_read_next_header(archive_.get(), &entry);
    is_empty_ = status == ARCHIVE_EOF;
    if (status != ARCHIVE_OK && !is_empty_) fail();
  }
  LibarchiveBytes(const LibarchiveBytes&) = delete;
  LibarchiveBytes& operator=(const LibarchiveBytes&) = delete;

  std::string read() {
    std::string piece(file_piece_bytes, '\0');
    const la_ssize_t count =
        is_empty_ ? 0 : archive_read_data(archive_.get(), piece.data(), piece.size());
    if (count < 0) fail();
    // libarchive takes a bzip2 member whose header is damaged for the end of the file.
    if (count == 0 && archive_filter_bytes(archive_.get(), -1) != stored_.file().size()) {
      fail_damaged(stored_.file(), compression_, "other bytes follow the compressed data");
    }
    piece.resize(count);
    return piece;
  }

 private:
  static la_ssize_t supply(archive*, void* context, const void** bytes) {
    auto& self = *static_cast<LibarchiveBytes*>(context);
    try {
      self.input_ = self.stored_.read();
    } catch (...) {
      self.read_failure_ = std::current_exception();  // An exception may not unwind through C.
      return ARCHIVE_FATAL;
    }
    *bytes = self.input_.data();
    return std::ssize(self.input_);
  }

  [[noreturn]] void fail() const {
    if (read_failure_) std::rethrow_exception(read_failure_);
    fail_damaged(stored_.file(), compression_, archive_error_string(archive_.get()));
  }

  StoredBytes stored_;
  std::string_view compression_;
  std::string input_;
  std::exception_ptr read_failure_;
  bool is_empty_ = false;
  std::unique_ptr<archive, int (*)(archive*)> archive_{archive_read_new(), archive_read_free};
};

template <class Bytes>
ByteSource source_of(std::shared_ptr<Bytes> bytes) {
  return [bytes = std::move(bytes)] { return bytes->read(); };
}

}  // namespace

std::string_view compression_of(std::string_view start, size_t shortest_signature) {
  using namespace std::string_view_literals;
  static constexpr std::array<std::pair<std::string_view, std::string_view>, 8> signatures{{
      {"\x1F\x8B", "gzip"},
      {"\x1F\x8B\x08\x00"sv, "gzip"},  // With the usual flags, for callers that want four bytes.
      {"\x1F\x8B\x08\x08", "gzip"},
      {"\x28\xB5\x2F\xFD", "zstd"},
      {"\x50\x2A\x4D\x18", "zstd"},  // A skippable frame, with which pzstd starts.
      {"\3757zXZ", "xz"},
      {"BZh", "bzip2"},
      {"BZh9", "bzip2"},
  }};
  for (const auto& [signature, name] : signatures) {
    if (signature.size() >= shortest_signature && start.starts_with(signature)) return name;
  }
  return {};
}

ByteSource decompressed(InputFile file) {
  const std::string_view compression =
      compression_of(file.read(0, std::min<int64_t>(file.size(), 8)));
  if (compression.empty()) return source_of(std::make_shared<StoredBytes>(std::move(file)));
  if (compression == "gzip") return source_of(std::make_shared<GzipBytes>(std::move(file)));
  return source_of(std::make_shared<LibarchiveBytes>(std::move(file), compression));
}

}  // namespace troupe::lm
