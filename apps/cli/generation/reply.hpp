#pragma once

#include <string>
#include <vector>

#include "troupe/lm/generator.hpp"

namespace troupe::cli {

/// Turns a sequence's tokens into text as they come. The text leaves out a stop token, and ends
/// before the first of its stop strings.
class Reply {
 public:
  Reply(const lm::Tokenizer& tokenizer, bool starts_text,
        std::vector<std::string> stop_strings = {});

  /// Returns the text that has become certain: what might begin a stop string is held back. Throws
  /// an `Error` if the logits were not finite.
  std::string add(const lm::Update& update);

  bool is_finished() const { return finish_ != lm::Finish::not_yet; }
  /// "stop" or "length", once it is finished.
  const char* finish_reason() const { return finish_ == lm::Finish::stop ? "stop" : "length"; }
  bool has_stopped() const { return finish_ == lm::Finish::stop; }
  const std::string& text() const { return text_; }
  const lm::Ids& ids() const { return ids_; }

 private:
  /// The length of the longest end of `held_` that begins a stop string.
  size_t doubtful_bytes() const;

  lm::Detokenizer detokenizer_;
  std::vector<std::string> stop_strings_;
  lm::Finish finish_ = lm::Finish::not_yet;
  std::string text_, held_;
  lm::Ids ids_;
};

}  // namespace troupe::cli
