#pragma once

#include <unordered_set>

#include "text/json.hpp"
#include "tokenizer/word_model.hpp"

namespace troupe::lm {

/// Each token has a score, and a word is cut into the tokens whose scores have the highest sum.
class Unigram final : public WordModel {
 public:
  /// From the "model" of a tokenizer.json.
  explicit Unigram(const Json& model);

  const Vocabulary& vocabulary() const override { return vocabulary_; }
  std::vector<int32_t> tokens_of(std::string_view word) const override;

 private:
  /// The last token of the best way to some byte of a word.
  struct Arrival {
    double score = 0;
    size_t start = 0;
    int32_t id = Vocabulary::none;
  };

  std::vector<Arrival> best_arrivals(std::string_view word) const;

  Vocabulary vocabulary_;
  std::vector<double> scores_;
  std::unordered_set<std::string, TextHash, std::equal_to<>> prefixes_;  // Of longer tokens.
  double unknown_score_ = 0;
  int32_t unknown_ = Vocabulary::none;
  bool falls_back_on_bytes_;
};

}  // namespace troupe::lm
