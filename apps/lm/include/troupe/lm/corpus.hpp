#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "troupe/lm/text_format.hpp"
#include "troupe/lm/tokens.hpp"

namespace troupe::lm {

/// A user's data as token ids, which stay on disk. Copies share them, and any thread may read them.
struct Corpus {
  /// A prompt with its completion, or a conversation.
  struct Exchange {
    int64_t start = 0;  ///< In `ids` and `labels`.
    int32_t length = 0;
    int32_t first_label = 0;  ///< The first of its tokens that the loss covers.
  };

  std::string name;
  /// All the plain text, end to end.
  Tokens stream;
  std::vector<Exchange> exchanges;
  Tokens ids;
  Tokens labels;  ///< Each id where the loss covers it, and otherwise `ignore_index`.
  bool has_conversations = false;

  /// Reads text, JSON Lines, ids in a .bin file, or a folder of these. `format` is called only if
  /// there is text. Throws an `InputError` that names the file, the line and the cause.
  static Corpus read(const std::filesystem::path& path, int64_t vocabulary,
                     const std::function<TextFormat()>& format);
  /// Throws an `InputError` unless `text` is UTF-8, and its ids are within the vocabulary.
  static Corpus of_text(std::string name, std::string_view text, int64_t vocabulary,
                        const Tokenizer& tokenizer);

  /// In the stream and the exchanges together.
  int64_t tokens() const;
  /// The most tokens in an exchange; 0 if there is none.
  int64_t longest_exchange() const;

  /// The start, and the last `fraction`, from 0 to 1, of both the stream and the exchanges.
  std::pair<Corpus, Corpus> split(double fraction) const;
};

/// The samples of the stream, as in `TokenDataset`, and then one for each exchange. An exchange is
/// padded or cut to `length`, and left out if that would cut off all that there is to learn.
class Samples final : public Dataset {
 public:
  /// `length` must be positive.
  Samples(Corpus corpus, int64_t length);

  int64_t size() const override { return stream_.size() + std::ssize(corpus_.exchanges); }
  Example get(int64_t index) const override;

 private:
  Corpus corpus_;
  TokenDataset stream_;
  int64_t length_;
};

/// The exchanges that do not fit in a sample.
struct Overlong {
  int64_t cut = 0;
  int64_t left_out = 0;
};

Overlong count_overlong(const Corpus& corpus, int64_t length);

}  // namespace troupe::lm
