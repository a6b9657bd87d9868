#include "text/text_file.hpp"

#include <algorithm>
#include <array>
#include <cerrno>

#include <iconv.h>

#include "text/unicode.hpp"
#include "troupe/tensor/error.hpp"

namespace troupe::lm {
namespace {

using namespace std::string_view_literals;

struct Signature {
  std::string_view start;
  const char* meaning;
};

// UTF-32LE comes first, since its mark begins with that of UTF-16LE.
constexpr std::array<Signature, 5> byte_order_marks{{{"\xFF\xFE\0\0"sv, "UTF-32LE"},
                                                     {"\0\0\xFE\xFF"sv, "UTF-32BE"},
                                                     {"\xFF\xFE", "UTF-16LE"},
                                                     {"\xFE\xFF", "UTF-16BE"},
                                                     {"\xEF\xBB\xBF", "UTF-8"}}};

constexpr std::array<Signature, 7> other_formats{{
    {"version https://git-lfs", "a Git LFS pointer; fetch the real file with 'git lfs pull'"},
    {"\x1F\x8B", "compressed with gzip; unpack it first"},
    {"\x28\xB5\x2F\xFD", "compressed with zstd; unpack it first"},
    {"PK\3\4", "a ZIP archive or an office document; give its text"},
    {"PAR1\x15", "a Parquet file; export it as JSON Lines"},
    {"%PDF-", "a PDF; give its text"},
    {"{\\rtf1", "in Rich Text Format; save it as plain text"},
}};

std::string start_of(const InputFile& file) {
  return file.read(0, std::min<int64_t>(file.size(), 32));
}

}  // namespace

void refuse_other_formats(const InputFile& file, size_t shortest_signature) {
  const std::string start = start_of(file);
  for (const auto& [signature, meaning] : other_formats) {
    if (signature.size() < shortest_signature || !start.starts_with(signature)) continue;
    throw InputError("{} is {}", file.path().string(), meaning);
  }
}

TextFile::TextFile(const std::filesystem::path& path) : file_(path) {
  detect_encoding();
  if (encoding_ == "UTF-8"sv) return;
  iconv_t converter = ::iconv_open("UTF-8", encoding_);
  if (reinterpret_cast<intptr_t>(converter) == -1) {
    throw Error("this system cannot convert {} from {}", path.string(), encoding_);
  }
  converter_ = {converter, ::iconv_close};
}

void TextFile::detect_encoding() {
  refuse_other_formats(file_);
  const std::string start = start_of(file_);
  for (const auto& [mark, encoding] : byte_order_marks) {
    if (!start.starts_with(mark)) continue;
    encoding_ = encoding;
    position_ = std::ssize(mark);
    return;
  }
  // Text has no NUL, so two ASCII characters with one each are UTF-16 without a mark.
  const auto wide = [&](size_t low) {
    const auto is_plain = [](char c) { return c >= '\t' && c <= '~'; };
    return start.size() >= 4 && is_plain(start[low]) && is_plain(start[low + 2]) &&
           start[1 - low] == 0 && start[3 - low] == 0;
  };
  if (wide(0)) encoding_ = "UTF-16LE";
  if (wide(1)) encoding_ = "UTF-16BE";
}

bool TextFile::read(std::string& text) {
  constexpr int64_t piece = 1 << 16;
  constexpr size_t longest_character = 4;
  const int64_t count = std::min(piece, file_.size() - position_);
  if (count == 0) return false;
  raw_ += file_.read(position_, count);
  position_ += count;

  for (const char c : decode()) {
    if (c == '\0') fail("it has a NUL character, so it is not text; save it as UTF-8");
    if (std::exchange(after_return_, c == '\r') && c == '\n') continue;
    text += after_return_ ? '\n' : c;
    if (text.back() == '\n') ++line_;
  }
  if (raw_.size() >= longest_character || (position_ == file_.size() && !raw_.empty())) {
    fail(fmt::format("the byte {:#04x} is not valid {}; save the file as UTF-8",
                     static_cast<uint8_t>(raw_[0]), encoding_));
  }
  return true;
}

std::string TextFile::decode() {
  if (!converter_) {
    std::string text = raw_.substr(0, valid_length(raw_));
    raw_.erase(0, text.size());
    return text;
  }
  std::string text(2 * raw_.size(), '\0');
  char* in = raw_.data();
  char* out = text.data();
  size_t unread = raw_.size();
  size_t room = text.size();
  ::iconv(converter_.get(), &in, &unread, &out, &room);  // What it stops at stays unread.
  raw_.erase(0, raw_.size() - unread);
  text.resize(text.size() - room);
  return text;
}

void TextFile::fail(std::string_view cause) const {
  throw InputError("{}, line {}: {}", file_.path().string(), line_, cause);
}

std::string read_text(const std::filesystem::path& path, int64_t max_bytes) {
  std::string text;
  for (TextFile file(path); file.read(text);) {
    if (std::ssize(text) > max_bytes) {
      throw InputError("{}: it is over {} bytes", path.string(), max_bytes);
    }
  }
  return text;
}

std::string extension_of(const std::filesystem::path& path) {
  std::string extension = path.extension();
  for (char& c : extension) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return extension;
}

bool is_present(const std::filesystem::path& path) {
  std::error_code ignored;
  return exists(std::filesystem::symlink_status(path, ignored));
}

}  // namespace troupe::lm
