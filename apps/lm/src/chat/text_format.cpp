#include "troupe/lm/text_format.hpp"

#include <algorithm>

#include "chat/builtin_templates.hpp"
#include "chat/renderer.hpp"
#include "files/names.hpp"
#include "text/json.hpp"

namespace troupe::lm {
namespace {

namespace fs = std::filesystem;

/// Generous, because the file also lists the added tokens, of which some models have thousands.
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

/// Folders without added_tokens_decoder have their special and added tokens in files of their own.
Json with_older_token_files(const Folders& folders, const Json& settings) {
  if (settings.contains("added_tokens_decoder")) return settings;
  Json all = read_if_present(folders / "special_tokens_map.json");
  if (all.is_null()) all = Json::object();
  for (const auto& [key, value] : settings.items()) {
    if (!key.ends_with("_token") || !all.contains(key)) all[key] = value;
  }
  const Json added = read_if_present(folders / "added_tokens.json");
  all["added_tokens"] = Json::object();
  for (const auto& [content, id] : added.items()) {
    all["added_tokens"][id.dump()] = {{"content", content}, {"normalized", true}};
  }
  return all;
}

/// New tokens are numbered in the file's order, so an object of extra_special_tokens becomes a
/// list.
Json with_extra_tokens_listed(const Folders& folders, Json settings) {
  constexpr auto key = "extra_special_tokens";
  const Json by_name = member(settings, key);
  if (!by_name.is_object()) return settings;
  const std::string text = read_text(folders / "tokenizer_config.json", max_tokenizer_config_bytes);
  settings[key] = Json::array();
  for (const std::string& name : keys_in_order(text, key))
    settings[key].push_back(member(by_name, name));
  return settings;
}

Tokenizer find_tokenizer(const Folders& folders, const Json& settings) {
  if (const fs::path path = folders / "tokenizer.json"; is_present(path)) {
    const Json all = with_older_token_files(folders, with_extra_tokens_listed(folders, settings));
    return Tokenizer::read(path, all.dump());
  }
  for (const char* name : {"tokenizer.model", "vocab.json", "vocab.txt", "tokenizer_config.json"}) {
    if (!is_present(folders / name)) continue;
    throw InputError(
        "{} has {} but no tokenizer.json; save the tokenizer again with transformers, or give "
        "token ids as .bin",
        (folders / name).parent_path().string(), name);
  }
  return {};
}

/// A special token is given as a string, or as an object with a "content".
SpecialTokens find_special_tokens(const Folders& folders, const Json& settings) {
  SpecialTokens tokens;
  for (const Json& source : {read_if_present(folders / "special_tokens_map.json"), settings,
                             member(settings, "extra_special_tokens")}) {
    if (!source.is_object()) continue;
    for (const auto& [key, token] : source.items()) {
      if (!key.ends_with("_token")) continue;
      const Json& content = token.is_object() ? member(token, "content") : token;
      tokens.erase(key);
      if (content.is_string()) tokens[key] = content.get<std::string>();
    }
  }
  return tokens;
}

void add_listed_stops(const fs::path& path, Ids& stops) {
  const Json file = read_if_present(path);
  // Iterating gives a list's elements, a number itself, and nothing for null.
  const bool is_nested = member(file, "eos_token_id").is_null();
  for (const Json& id : member(is_nested ? member(file, "text_config") : file, "eos_token_id")) {
    stops.push_back(
        within(path.native(), [&] { return checked<int64_t>("eos_token_id", id, token_ids); }));
  }
}

std::string read_template(const fs::path& path) {
  std::string jinja = read_text(path, max_settings_bytes);
  if (jinja.empty()) throw InputError("{} is empty", path.string());
  return jinja;
}

/// The template's source is empty if the model has none.
ChatTemplate find_template(const Folders& folders, const Json& settings) {
  if (const fs::path own = folders / chat_template_file; is_present(own)) {
    const fs::path for_tools = own.parent_path() / tool_template_file;
    return {own, read_template(own), is_present(for_tools) ? read_template(for_tools) : ""};
  }
  // Some multimodal models have the template only among their processor's files.
  const bool is_listed = !member(settings, "chat_template").is_null();
  ChatTemplate chat{folders / (is_listed ? "tokenizer_config.json" : "chat_template.json")};
  const Json file = is_listed ? settings : read_if_present(chat.name);
  for (const Json& entry : member(file, "chat_template")) {
    const Json& text = entry.is_object() ? member(entry, "template") : entry;
    if (!text.is_string()) continue;
    if (!entry.is_object() || member(entry, "name") == "default") chat.source = text;
    if (member(entry, "name") == "tool_use") chat.tool_source = text;
  }
  return chat;
}

}  // namespace

TextFormat TextFormat::read(const fs::path& folder, const fs::path& base) {
  const Folders folders{folder, base};
  const Json settings = read_if_present(folders / "tokenizer_config.json");
  TextFormat format{.tokenizer = find_tokenizer(folders, settings),
                    .eos = {},
                    .named_stops = {},
                    .special_tokens = find_special_tokens(folders, settings)};
  Ids& stops = format.named_stops;
  if (const auto named = format.special_tokens.find("eos_token");
      named != format.special_tokens.end()) {
    if (const auto id = format.tokenizer.id_of(named->second)) stops.push_back(*id);
  }
  add_listed_stops(folders / "generation_config.json", stops);
  add_listed_stops(folders / "config.json", stops);
  if (!is_present(folders / "tokenizer.json")) {
    // A config that was made for bytes often keeps the EOS of a larger vocabulary.
    std::erase_if(stops, [&](int64_t id) { return id >= format.tokenizer.size(); });
    if (stops.empty()) stops.push_back(0);
  } else if (const auto usual = format.tokenizer.id_of("<|endoftext|>"); usual && stops.empty()) {
    stops.push_back(*usual);
  }
  if (!stops.empty()) format.eos = stops.front();

  format.chat = find_template(folders, settings);
  format.chat.is_own = !format.chat.source.empty();
  if (!format.chat.is_own) format.chat = default_template(format.tokenizer);
  return format;
}

void TextFormat::use_template(const std::string& file_or_name) {
  if (is_present(file_or_name)) {
    chat = {file_or_name, read_template(file_or_name)};
  } else {
    chat = builtin_template(file_or_name);
  }
  // Reports a mistake in the template now, whatever the data.
  static_cast<void>(ChatRenderer(*this));
}

int64_t TextFormat::required_eos() const {
  if (!eos) throw InputError("the model names no EOS token; set eos_token_id in its config.json");
  return *eos;
}

std::optional<int64_t> TextFormat::turn_end() const { return ChatRenderer(*this).turn_end(); }

Ids TextFormat::stops() const {
  Ids all = named_stops;
  try {
    const std::optional<int64_t> end = turn_end();
    if (end && std::ranges::count(all, *end) == 0) all.push_back(*end);
  } catch (const InputError&) {
    return all;  // A template that cannot run is an error only when a chat is rendered.
  }
  return all;
}

std::string TextFormat::chat_prompt(const std::vector<Message>& messages,
                                    std::string_view variables) const {
  Conversation conversation{.variables = parse_object(variables)};
  for (const auto& [role, content] : messages) {
    conversation.messages.push_back({{"role", role}, {"content", content}});
  }
  return ChatRenderer(*this)
      .render(conversation.messages, conversation.variables, Ending::open)
      .text;
}

std::string decode_text(const std::string& name, std::string bytes) {
  std::string text;
  TextFile(name, [&] { return std::exchange(bytes, {}); }).read(text);
  return text;
}

}  // namespace troupe::lm
