#include "files/chat_settings.hpp"

#include <algorithm>

#include "files/names.hpp"
#include "text/json.hpp"

namespace troupe::lm {
namespace {

/// An absent file counts as an empty object, and is made only if `change` adds to it.
void edit_json(TextFiles& files, const char* name, const std::function<void(Json&)>& change) {
  const Json before = files.contains(name) ? within(name, [&] { return parse_object(files[name]); })
                                           : Json::object();
  Json after = before;
  change(after);
  if (after != before) files[name] = after.dump(2) + "\n";
}

bool lists_id(const Json& ids, int64_t id) { return std::ranges::find(ids, Json(id)) != ids.end(); }

void add_template(const TextFormat& format, TextFiles& files) {
  files[chat_template_file] = format.chat.source;
  files.erase(tool_template_file);
  if (!files.contains("tokenizer.json")) return;
  edit_json(files, "tokenizer_config.json", [&](Json& settings) {
    settings["chat_template"] = format.chat.source;  // Where older tools look.
    if (format.eos && !format.special_tokens.contains("eos_token")) {
      settings["eos_token"] = format.tokenizer.bytes_of(*format.eos);
    }
  });
}

// Some tools read only one of the config files, and only the first id of a list.
void add_stop(const TextFormat& format, int64_t stop, TextFiles& files) {
  const bool is_new = std::ranges::count(format.named_stops, stop) == 0;
  edit_json(files, "generation_config.json", [&](Json& settings) {
    const Json listed =
        member(settings.empty() ? parse_object(files.at(config_file)) : settings, "eos_token_id");
    if (listed == stop || (format.chat.is_own && lists_id(listed, stop))) return;
    Json ids = Json::array({stop});
    for (const int64_t id : format.named_stops) {
      if (!lists_id(ids, id)) ids.push_back(id);
    }
    settings["eos_token_id"] = ids;
    settings.erase("_from_model_config");
  });
  if (!is_new) return;
  edit_json(files, config_file, [&](Json& config) { config["eos_token_id"] = stop; });
  // For a template that writes eos_token, changing that token would change the rendered text.
  if (format.chat.source.find("eos_token") != std::string::npos) return;
  const auto set_eos = [&](Json& settings) {
    settings["eos_token"] = format.tokenizer.bytes_of(stop);
  };
  edit_json(files, "tokenizer_config.json", set_eos);
  if (files.contains("special_tokens_map.json"))
    edit_json(files, "special_tokens_map.json", set_eos);
}

}  // namespace

void add_chat_settings(const TextFormat& format, TextFiles& files) {
  if (!format.chat.is_own) add_template(format, files);
  if (const std::optional<int64_t> stop = format.turn_end()) add_stop(format, *stop, files);
}

}  // namespace troupe::lm
