#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "troupe/tensor/file.hpp"

namespace troupe::lm {

/// A text file in UTF-8, UTF-16 or UTF-32, read a piece at a time as UTF-8, without a byte-order
/// mark and with "\n" for every line ending. Failures are `InputError`s that name file and line.
class TextFile {
 public:
  explicit TextFile(const std::filesystem::path& path);

  /// Appends whole characters to `text`. Returns false if the file had ended.
  bool read(std::string& text);

 private:
  void detect_encoding();
  /// Takes from `raw_` what is whole and valid.
  std::string decode();
  [[noreturn]] void fail(std::string_view cause) const;

  InputFile file_;
  const char* encoding_ = "UTF-8";
  std::shared_ptr<void> converter_;  // Null for UTF-8.
  int64_t position_ = 0;
  std::string raw_;
  int64_t line_ = 1;
  bool after_return_ = false;
};

/// All of such a file, which may have at most `max_bytes`.
std::string read_text(const std::filesystem::path& path, int64_t max_bytes);

/// Throws an `InputError` that names the format, if `file` starts as an archive, a document or a
/// Git LFS pointer does.
void refuse_other_formats(const InputFile& file, size_t shortest_signature = 0);

/// In lower case, with its dot.
std::string extension_of(const std::filesystem::path& path);

/// Also for a link that leads nowhere, which is a missing file and not an absent one.
bool is_present(const std::filesystem::path& path);

}  // namespace troupe::lm
