// The variables that Hugging Face's tools read.

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include <unistd.h>

#include "text/pattern.hpp"
#include "text/text_file.hpp"
#include "text/unicode.hpp"
#include "troupe/actors/terminal.hpp"
#include "troupe/lm/hub.hpp"
#include "troupe/tensor/error.hpp"

namespace troupe::lm {
namespace {

namespace fs = std::filesystem;

/// The first of these that is set and not empty.
std::string variable(std::initializer_list<const char*> names, std::string fallback = "") {
  for (const char* name : names) {
    if (const char* value = std::getenv(name); value != nullptr && *value != '\0') return value;
  }
  return fallback;
}

/// `text` with each $NAME and ${NAME} replaced, if that variable is set.
std::string with_variables(const std::string& text) {
  const Pattern reference(R"(\$\w+|\$\{\w+\})");
  if (valid_length(text) != text.size()) return text;
  std::string expanded;
  reference.each_part(text, [&](Pattern::Match part, bool is_match) {
    const std::string written = text.substr(part.begin, part.end - part.begin);
    std::string name = written;
    std::erase_if(name, [](char c) { return c == '$' || c == '{' || c == '}'; });
    const char* value = is_match ? std::getenv(name.c_str()) : nullptr;
    expanded += value != nullptr ? value : written;
  });
  return expanded;
}

fs::path path_variable(std::initializer_list<const char*> names, const fs::path& fallback) {
  const std::string path = variable(names, fallback);
  const bool is_at_home = path == "~" || path.starts_with("~/");
  return with_variables(is_at_home ? variable({"HOME"}, ".") + path.substr(1) : path);
}

bool is_on(std::initializer_list<const char*> names) {
  std::string value = variable(names);
  for (char& c : value) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  return value == "1" || value == "ON" || value == "YES" || value == "TRUE";
}

void read_timeout(const char* name, std::chrono::seconds& timeout) {
  constexpr int64_t longest = 86400;
  const int64_t seconds = std::strtoll(variable({name}).c_str(), nullptr, 10);
  if (seconds > 0) timeout = std::chrono::seconds(std::min(seconds, longest));
}

void show_progress(const std::string& file, int64_t done, int64_t size, bool on_terminal) {
  const std::string line =
      fmt::format("downloading {}: {:.1f} of {:.1f} MB", printable(file),
                  static_cast<double>(done) / 1e6, static_cast<double>(size) / 1e6);
  const bool stays = !on_terminal || done == size;
  std::fputs(fmt::format("{}{}{}", on_terminal ? "\x1b[K" : "", line, stays ? "\n" : "\r").c_str(),
             stderr);
}

/// Redraws one line on a terminal, and otherwise prints a new line now and then.
auto progress_on_stderr() {
  using Clock = std::chrono::steady_clock;
  const bool on_terminal = can_redraw();
  return [on_terminal, shown = Clock::now()](const std::string& file, int64_t done,
                                             int64_t size) mutable {
    if (done < size && Clock::now() - shown < std::chrono::milliseconds(on_terminal ? 100 : 5000)) {
      return;
    }
    shown = Clock::now();
    show_progress(file, done, size, on_terminal);
  };
}

}  // namespace

Hub Hub::from_environment() {
  const fs::path home =
      path_variable({"HF_HOME"}, path_variable({"XDG_CACHE_HOME"}, "~/.cache") / "huggingface");
  Hub hub{.cache = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub"),
          .offline = is_on({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"})};
  hub.endpoint = variable({"HF_ENDPOINT"}, hub.endpoint);
  while (hub.endpoint.ends_with('/')) hub.endpoint.pop_back();
  read_timeout("HF_HUB_ETAG_TIMEOUT", hub.answer_timeout);
  read_timeout("HF_HUB_DOWNLOAD_TIMEOUT", hub.stall_timeout);
  if (!is_on({"HF_HUB_DISABLE_PROGRESS_BARS"})) hub.on_progress = progress_on_stderr();
  hub.on_notice = [](const std::string& line) { fmt::print(stderr, "{}\n", printable(line)); };
  if (is_on({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) return hub;

  hub.token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  const fs::path saved = path_variable({"HF_TOKEN_PATH"}, home / "token");
  if (hub.token.empty() && ::access(saved.c_str(), R_OK) == 0) hub.token = read_text(saved, 4096);
  hub.token = std::string(trim(hub.token));
  return hub;
}

}  // namespace troupe::lm
