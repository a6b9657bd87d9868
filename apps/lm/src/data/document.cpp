#include "data/document.hpp"

#include <algorithm>

#include "text/text_file.hpp"
#include "troupe/tensor/error.hpp"

namespace troupe::lm {

void read_document(const std::filesystem::path& path, const Tokenizer& tokenizer,
                   const std::function<void(const Ids&)>& take) {
  constexpr size_t max_word_bytes = 16 << 20;
  bool is_start = true;
  const auto encode = [&](std::string_view piece) {
    take(std::exchange(is_start, false) ? tokenizer.encode_start(piece)
                                        : tokenizer.encode_continuation(piece));
  };
  TextFile file(path);
  std::string text;
  int64_t line = 1;  // Of the start of `text`.
  for (size_t seen = 0; file.read(text); seen = text.size()) {
    const std::string_view piece(text.data(), tokenizer.find_cut(text, seen));
    if (!piece.empty()) encode(piece);
    line += std::ranges::count(piece, '\n');
    text.erase(0, piece.size());
    if (text.size() > max_word_bytes) {
      throw InputError("{}, line {}: a word is over {} bytes long", path.string(), line,
                       max_word_bytes);
    }
  }
  encode(text);
  take(tokenizer.suffix());
}

}  // namespace troupe::lm
