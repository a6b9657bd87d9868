#pragma once

#include <gmock/gmock.h>

#include "cli.hpp"
#include "troupe/lm/corpus.hpp"
#include "troupe/tensor/losses.hpp"

namespace troupe::test {

inline lm::Ids ids_of(const lm::Tokens& tokens) {
  return tokens.read(0, tokens.size()).to_vector<int64_t>();
}

/// Reads data as `troupe` does. Tokens are bytes until `use_model`.
class Corpora : public testing::Test {
 protected:
  void use_model(const std::string& family) { format = lm::TextFormat::read(reference(family)); }

  lm::Corpus read(const std::vector<std::filesystem::path>& paths) {
    return lm::Corpus::read(paths, options);
  }

  lm::Corpus with(const std::string& name, const std::string& contents) {
    write_file(folder / name, contents);
    return read({folder / name});
  }

  /// The records' text, with what is learned in « ».
  std::string shown(const lm::Corpus& corpus) const {
    const lm::Ids labels = ids_of(corpus.labels);
    std::string text;
    bool is_learned = false;
    for (size_t i = 0; const int64_t id : ids_of(corpus.ids)) {
      if (is_learned != (labels[i] != ignore_index)) text += is_learned ? "»" : "«";
      is_learned = labels[i++] != ignore_index;
      text += format.tokenizer.bytes_of(id);
    }
    return text + (is_learned ? "»" : "");
  }
  std::string shown(const std::string& record) { return shown(with("a.jsonl", record)); }

  TempDir folder;
  lm::TextFormat format;
  lm::DataOptions options{509, [this] { return format; }};
};

}  // namespace troupe::test
