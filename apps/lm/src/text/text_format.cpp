#include "troupe/lm/text_format.hpp"

#include "text/json.hpp"

namespace troupe::lm {
namespace {

namespace fs = std::filesystem;

/// It lists the added tokens too, of which some models have thousands.
constexpr int64_t max_tokenizer_config_bytes = 16 << 20;

struct Folders {
  fs::path own, base;

  fs::path operator/(const char* name) const {
    return (base.empty() || is_present(own / name) ? own : base) / name;
  }
};

Json read_if_present(const fs::path& path) {
  return is_present(path) ? read_object(path, max_tokenizer_config_bytes) : Json();
}

Tokenizer find_tokenizer(const Folders& folders) {
  if (is_present(folders / "tokenizer.json")) return Tokenizer::read(folders / "tokenizer.json");
  for (const char* name : {"tokenizer.model", "vocab.json", "vocab.txt", "tokenizer_config.json"}) {
    if (!is_present(folders / name)) continue;
    throw InputError(
        "{} has {} but no tokenizer.json; save the tokenizer again with transformers, or give "
        "token ids as .bin",
        (folders / name).parent_path().string(), name);
  }
  return {};
}

/// The spelling of a special token, which is a string or an object with a "content".
std::string special_token(const Folders& folders, const Json& settings, const char* key) {
  const Json older = read_if_present(folders / "special_tokens_map.json");
  const Json& token = member(settings.contains(key) ? settings : older, key);
  const Json& content = token.is_object() ? member(token, "content") : token;
  return content.is_string() ? content.get<std::string>() : "";
}

void add_listed_stops(const fs::path& path, Ids& stops) {
  const Json file = read_if_present(path);
  // Iterating gives a list's elements, a number itself, and nothing for null.
  for (const Json& id : member(file, "eos_token_id")) {
    stops.push_back(
        within(path.native(), [&] { return checked<int64_t>("eos_token_id", id, token_ids); }));
  }
}

/// Empty if there is none.
std::string find_jinja(const Folders& folders, const Json& settings) {
  if (const fs::path own = folders / "chat_template.jinja"; is_present(own)) {
    std::string jinja = read_text(own, max_settings_bytes);
    if (jinja.empty()) throw InputError("{} is empty", own.string());
    return jinja;
  }
  const Json& listed = member(settings, "chat_template");
  for (const Json& entry : listed) {
    const Json& text = member(entry, "name") == "default" ? member(entry, "template") : entry;
    if (text.is_string()) return text;
  }
  return {};
}

/// A base model has no template, but often the tokens for one.
std::optional<ChatTemplate> chat_by_tokens(const Tokenizer& tokenizer, const std::string& bos) {
  using enum ChatTemplate::Style;
  if (tokenizer.id_of("<|im_start|>")) return ChatTemplate{chatml};
  if (tokenizer.id_of("<|start_header_id|>")) return ChatTemplate{llama3, bos};
  return {};
}

}  // namespace

TextFormat TextFormat::read(const fs::path& folder, const fs::path& base) {
  const Folders folders{folder, base};
  TextFormat format{.tokenizer = find_tokenizer(folders), .eos = {}, .stops = {}};
  const Json settings = read_if_present(folders / "tokenizer_config.json");
  if (const auto id = format.tokenizer.id_of(special_token(folders, settings, "eos_token"))) {
    format.stops.push_back(*id);
  }
  add_listed_stops(folders / "generation_config.json", format.stops);
  add_listed_stops(folders / "config.json", format.stops);
  if (!is_present(folders / "tokenizer.json")) {
    // A config that was made for bytes often keeps the EOS of a larger vocabulary.
    std::erase_if(format.stops, [&](int64_t id) { return id >= format.tokenizer.size(); });
    if (format.stops.empty()) return {};
  } else if (const auto usual = format.tokenizer.id_of("<|endoftext|>");
             usual && format.stops.empty()) {
    format.stops.push_back(*usual);
  }
  if (!format.stops.empty()) format.eos = format.stops.front();

  const std::string jinja = find_jinja(folders, settings);
  const std::string bos = special_token(folders, settings, "bos_token");
  format.chat =
      jinja.empty() ? chat_by_tokens(format.tokenizer, bos) : ChatTemplate::recognize(jinja, bos);
  if (const auto end =
          format.chat ? format.tokenizer.id_of(format.chat->turn_end()) : std::nullopt) {
    format.chat_is_assumed = jinja.empty();
    format.stops.push_back(*end);
  } else {
    format.chat.reset();
  }
  return format;
}

int64_t TextFormat::required_eos() const {
  if (!eos) throw InputError("the model names no EOS token; set eos_token_id in its config.json");
  return *eos;
}

const ChatTemplate& TextFormat::required_chat() const {
  if (!chat) {
    throw InputError(
        "messages need a model whose chat template is ChatML or Llama 3's, and this one has "
        "neither, or a variant that is not supported; give a plain prompt");
  }
  return *chat;
}

}  // namespace troupe::lm
