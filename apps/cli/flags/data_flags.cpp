#include "flags/data_flags.hpp"

#include <ctime>

#include <fmt/chrono.h>

namespace troupe::cli {
namespace {

std::optional<std::tm> parse_chat_date(const std::string& text) {
  if (text == "none") return {};
  for (const char* form : {"%Y-%m-%dT%H:%M:%S", "%Y-%m-%d"}) {
    std::tm time{};
    const char* rest = ::strptime(text.c_str(), form, &time);
    if (rest != nullptr && *rest == '\0') return time;
  }
  throw InputError("'{}' is not a date such as 2025-03-01 or 2025-03-01T09:30:00, or none", text);
}

}  // namespace

std::string current_chat_date() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  ::localtime_r(&now, &local);
  return fmt::format("{:%Y-%m-%dT%H:%M:%S}", local);
}

void ChatFlags::add_to(Command& command) {
  command.option("--chat-template", "FILE|NAME",
                 "A Jinja file, or chatml, llama3 or plain (default: the model's own)",
                 [this](const std::string& text) {
                   if (text.empty()) throw InputError("the name is empty");
                   chat_template = text;
                 });
  command.option("--chat-date", "DATE", "What a template takes for today, or none (default: now)",
                 [this](const std::string& text) {
                   parse_chat_date(text);
                   chat_date = text;
                 });
  command.flag("--byte-tokens", byte_tokens,
               "Take bytes for the tokens of a trained model that has no tokenizer");
}

void ChatFlags::check_tokenizer(bool is_lacking, int64_t vocabulary) const {
  if (!is_lacking || byte_tokens) return;
  throw InputError(
      "the model has a vocabulary of {} but no tokenizer.json; add the tokenizer that it was "
      "trained with, or pass --byte-tokens if it was trained on bytes",
      vocabulary);
}

lm::TextFormat ChatFlags::applied_to(lm::TextFormat format) const {
  format.chat_time = parse_chat_date(chat_date.value_or(current_chat_date()));
  if (!chat_template.empty()) format.use_template(chat_template);
  return format;
}

void DataFlags::add_to(Command& command) {
  command.option("--data", paths,
                 "Text, JSON, CSV, Parquet, token ids as .bin, or a folder; may be repeated");
  command.repeated_option("--columns", "NAMES",
                          "Which column is which, as question=frage,answer=antwort",
                          [this](const std::string& text) { columns.add(text); });
  command.flag("--join-text", join_text,
               "Join the text of records into one stream, like plain text");
  command.flag("--no-detect", no_detect,
               "Detect no splits in a folder, and no tables or JSON in text");
  ChatFlags::add_to(command);
}

lm::DataOptions DataFlags::options(int64_t vocabulary, std::function<lm::TextFormat()> format,
                                   lm::DataOptions::Split split) const {
  return {vocabulary, std::move(format), columns, join_text, split, !no_detect};
}

}  // namespace troupe::cli
