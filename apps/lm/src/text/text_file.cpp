#include "text/text_file.hpp"

#include <algorithm>
#include <array>

#include <unicode/ucnv.h>
#include <unicode/ustring.h>

#include "troupe/tensor/error.hpp"

namespace troupe::lm {
namespace {

using namespace std::string_view_literals;

struct Signature {
  std::string_view bytes;
  const char* meaning;
  size_t offset = 0;
};

constexpr std::array<Signature, 10> other_formats{{
    {"version https://git-lfs", "a Git LFS pointer; fetch the real file with 'git lfs pull'"},
    {"PK\3\4", "a ZIP archive or an office document; unpack it, or save it as text or CSV"},
    {"ustar\0"sv, "a tar archive; unpack it, and give the folder", 257},
    {"ustar  \0"sv, "a tar archive; unpack it, and give the folder", 257},
    {"7z\xBC\xAF", "a 7-Zip archive; unpack it first"},
    {"\x04\x22\x4D\x18", "compressed with LZ4; unpack it first"},
    {"\xD0\xCF\x11\xE0", "an office document; save it as text or CSV"},
    {"PAR1\x15", "a Parquet file, which is read only as data, and not from inside another format"},
    {"%PDF-", "a PDF; give its text"},
    {"{\\rtf1", "in Rich Text Format; save it as plain text"},
}};

void refuse_signatures(const std::filesystem::path& path, std::string_view start,
                       size_t shortest_signature) {
  if (const std::string_view name = compression_of(start, shortest_signature); !name.empty()) {
    throw InputError("{} is compressed with {}; unpack it first", path.string(), name);
  }
  for (const auto& [bytes, meaning, offset] : other_formats) {
    if (bytes.size() < shortest_signature || start.size() < offset) continue;
    if (start.substr(offset).starts_with(bytes)) {
      throw InputError("{} is {}", path.string(), meaning);
    }
  }
}

std::string to_utf8(std::u16string_view utf16) {
  std::string utf8(3 * utf16.size(), '\0');
  int32_t length = 0;
  UErrorCode status = U_ZERO_ERROR;
  u_strToUTF8WithSub(utf8.data(), static_cast<int32_t>(utf8.size()), &length, utf16.data(),
                     static_cast<int32_t>(utf16.size()), 0xFFFD, nullptr, &status);
  utf8.resize(length);
  return utf8;
}

/// The first byte of the sequence at which `converter` stopped.
uint8_t invalid_byte(const UConverter* converter) {
  std::array<char, 32> bytes{};
  int8_t length = bytes.size();
  UErrorCode status = U_ZERO_ERROR;
  ucnv_getInvalidChars(converter, bytes.data(), &length, &status);
  return bytes[0];
}

}  // namespace

void refuse_other_formats(const InputFile& file, size_t shortest_signature) {
  refuse_signatures(file.path(), file.read(0, std::min<int64_t>(file.size(), 512)),
                    shortest_signature);
}

TextFile::TextFile(const std::filesystem::path& path)
    : TextFile(path, decompressed(InputFile(path))) {}

TextFile::TextFile(const std::filesystem::path& name, ByteSource source)
    : path_(name), source_(std::move(source)), piece_(source_()) {
  refuse_signatures(name, piece_, 0);
  UErrorCode status = U_ZERO_ERROR;
  int32_t mark_bytes = 0;
  const char* marked = ucnv_detectUnicodeSignature(
      piece_.data(), static_cast<int32_t>(piece_.size()), &mark_bytes, &status);
  if (marked != nullptr) encoding_ = marked;
  piece_.erase(0, mark_bytes);
  converter_ = {ucnv_open(encoding_, &status), ucnv_close};
  ucnv_setToUCallBack(converter_.get(), UCNV_TO_U_CALLBACK_STOP, nullptr, nullptr, nullptr,
                      &status);
  if (status > U_ZERO_ERROR) {
    throw Error("cannot convert {} from {}: {}", name.string(), encoding_, u_errorName(status));
  }
}

bool TextFile::read(std::string& text) {
  if (piece_.empty()) return false;
  const std::string bytes = std::exchange(piece_, source_());
  std::u16string utf16(2 * bytes.size() + 2, u'\0');
  const char* in = bytes.data();
  char16_t* out = utf16.data();
  UErrorCode status = U_ZERO_ERROR;
  ucnv_toUnicode(converter_.get(), &out, out + utf16.size(), &in, in + bytes.size(), nullptr,
                 static_cast<UBool>(piece_.empty()), &status);
  append_with_newlines(to_utf8({utf16.data(), out}), text);
  if (status > U_ZERO_ERROR) {
    fail(fmt::format("the byte {:#04x} is not valid {}; save the file as UTF-8",
                     invalid_byte(converter_.get()), encoding_));
  }
  return true;
}

void TextFile::append_with_newlines(std::string_view utf8, std::string& text) {
  for (const char c : utf8) {
    if (c == '\0') {
      fail(
          "it has a NUL character, so it is not text, or is UTF-16 without a byte-order mark; "
          "save it as UTF-8");
    }
    if (std::exchange(after_return_, c == '\r') && c == '\n') continue;
    text += after_return_ ? '\n' : c;
    if (text.back() == '\n') ++line_;
  }
}

void TextFile::fail(std::string_view cause) const {
  throw InputError("{}, line {}: {}", path_.string(), line_, cause);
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
