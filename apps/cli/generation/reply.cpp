#include "generation/reply.hpp"

#include <algorithm>

namespace troupe::cli {

Reply::Reply(const lm::Tokenizer& tokenizer, bool starts_text,
             std::vector<std::string> stop_strings)
    : detokenizer_(tokenizer, starts_text), stop_strings_(std::move(stop_strings)) {}

std::string Reply::add(const lm::Update& update) {
  if (is_finished()) return {};
  if (update.finish == lm::Finish::not_finite) throw Error("the model's logits are not finite");
  finish_ = update.finish;
  if (update.token) {
    ids_.push_back(*update.token);
    if (!has_stopped()) held_ += detokenizer_.add(*update.token);
  }
  if (is_finished()) held_ += detokenizer_.finish();

  size_t stop = std::string::npos;
  for (const std::string& text : stop_strings_) stop = std::min(stop, held_.find(text));
  if (stop != std::string::npos) {
    held_.resize(stop);
    finish_ = lm::Finish::stop;
  }
  std::string certain = held_.substr(0, held_.size() - (is_finished() ? 0 : doubtful_bytes()));
  held_.erase(0, certain.size());
  text_ += certain;
  return certain;
}

size_t Reply::doubtful_bytes() const {
  std::string_view end = held_;
  const auto begins = [&](const std::string& text) { return text.starts_with(end); };
  while (!end.empty() && std::ranges::none_of(stop_strings_, begins)) end.remove_prefix(1);
  return end.size();
}

}  // namespace troupe::cli
