#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "text/decompressor.hpp"
#include "troupe/tensor/file.hpp"

struct UConverter;

namespace troupe::lm {

/// A text file, read a piece at a time as UTF-8, without a byte-order mark and with "\n" for every
/// line ending. The file is UTF-8 unless its mark says otherwise, and may be compressed with gzip,
/// zstd, xz or bzip2. Failures are `InputError`s that name file and line.
class TextFile {
 public:
  explicit TextFile(const std::filesystem::path& path);
  /// `name` stands for the path in errors.
  TextFile(const std::filesystem::path& name, ByteSource source);

  /// Appends whole characters to `text`. Returns false if the file had ended.
  bool read(std::string& text);

 private:
  void append_with_newlines(std::string_view utf8, std::string& text);
  [[noreturn]] void fail(std::string_view cause) const;

  std::filesystem::path path_;
  ByteSource source_;
  std::string piece_;  // The next bytes to decode. Empty at the end of the file.
  const char* encoding_ = "UTF-8";
  std::shared_ptr<UConverter> converter_;
  int64_t line_ = 1;
  bool after_return_ = false;
};

/// The whole text of a `TextFile`, which may have at most `max_bytes`.
std::string read_text(const std::filesystem::path& path, int64_t max_bytes);

/// Throws an `InputError` that names the format, if `file` starts as compressed data, an archive, a
/// document or a Git LFS pointer does.
void refuse_other_formats(const InputFile& file, size_t shortest_signature = 0);

/// In lower case, with its dot.
std::string extension_of(const std::filesystem::path& path);

/// Also true for a dangling link, which should be reported as a broken file and not passed over as
/// absent.
bool is_present(const std::filesystem::path& path);

}  // namespace troupe::lm
