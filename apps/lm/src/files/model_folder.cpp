// Reading a model's folder.

#include "troupe/lm/model_folder.hpp"

#include <algorithm>

#include "adapters/adapter_json.hpp"
#include "files/adapting.hpp"
#include "files/config_json.hpp"
#include "files/names.hpp"
#include "files/shards.hpp"
#include "troupe/tensor/safetensors.hpp"
#include "weights/expert_weights.hpp"
#include "weights/stored_names.hpp"

namespace troupe::lm {
namespace {

namespace fs = std::filesystem;

constexpr auto byte_tokens_key = "troupe_byte_tokens";
/// PEFT may list every module of every expert.
constexpr int64_t max_adapter_settings_bytes = 16 << 20;

/// The tokenizer's and generation's files are copied into the saved model, so a link must not bring
/// in an unrelated file.
void refuse_outside_link(const fs::path& file, const fs::path& folder) {
  const fs::path target = fs::canonical(file);
  const fs::path home = target.parent_path();
  // The cache keeps a file with its model, or as blobs/XX/HASH if models share it.
  constexpr size_t hash_digits = 64;
  const std::string name = target.filename();
  const bool is_in_hub_cache = (home.filename() == "blobs" &&
                                home.parent_path().filename().native().starts_with("models--")) ||
                               (home.parent_path().filename() == "blobs" &&
                                name.size() == hash_digits && home.filename() == name.substr(0, 2));
  if (is_in_hub_cache || *target.lexically_relative(fs::canonical(folder)).begin() != "..") return;
  throw InputError("{} is a link to {}, outside the model's folder; put a copy in its place",
                   file.string(), target.string());
}

/// Adds `folder`'s companion files, each in place of any earlier file of the same name.
void add_companions(ModelFolder& model, const fs::path& folder) {
  for (const char* name : companion_files) {
    if (!is_present(folder / name)) continue;
    model.companions[name] = std::make_shared<const InputFile>(folder / name);
    refuse_outside_link(folder / name, folder);
  }
}

ModelConfig parse_config_in(const fs::path& path, const std::string& text) {
  return within(path.native(), [&] { return parse_config(parse_object(text)); });
}

ModelFolder read_whole(const std::string& name, const fs::path& folder) {
  ModelFolder model{.origin = folder == name ? fs::canonical(folder).string() : name,
                    .location = folder};
  add_companions(model, folder);
  const fs::path config = folder / config_file;
  model.config_text = read_text(config, max_settings_bytes);
  model.config = parse_config_in(config, model.config_text);
  const Weights stored = read_stored_weights(folder);
  if (stored.empty()) return model;
  within(fmt::format("the weights do not fit {}", config.string()), [&] {
    model.weights = in_own_names(stored, model.config, model.other_parts);
    // Multimodal configs say in several places, and with several defaults, whether the head is
    // tied.
    if (!model.other_parts.body.empty() &&
        !model.weights.contains(fmt::format("{}.weight", head_module))) {
      model.config.tied = true;
    }
    if (model.config.tied) drop_tied_head(model.weights, model.config);
    join_experts(model.weights, model.config);
    check_weights(model.weights, model.config);
  });
  return model;
}

struct Adapter {
  std::string text;
  std::string base;
};

std::optional<Adapter> adapter_in(const fs::path& folder) {
  const fs::path path = folder / adapter_config_file;
  if (!is_present(path)) return {};
  const std::string text = read_text(path, max_adapter_settings_bytes);
  return Adapter{text, within(path.native(),
                              [&] { return parse_adapter_base(parse_adapter_settings(text)); })};
}

bool has_whole_weights(const fs::path& folder) {
  return is_present(folder / weights_file) || is_present(folder / index_file);
}

/// As in `transformers`: an adapter in a folder applies to the whole model beside it, if there is
/// one, and an adapter on the Hub always to the base that it names.
bool is_own_base(const std::string& model, const fs::path& folder) {
  return folder == model && is_present(folder / config_file) && has_whole_weights(folder);
}

/// A model for bytes may have some special tokens too, or a padded vocabulary.
bool needs_tokenizer(int64_t vocabulary, const Json& config) {
  constexpr int64_t largest_for_bytes = 1024;
  return vocabulary > largest_for_bytes && member(config, byte_tokens_key) != true;
}

fs::path locate_base(const fs::path& folder, const Adapter& adapter, const Hub& hub,
                     Hub::Part part) {
  return within(
      fmt::format("the base_model_name_or_path of {}", (folder / adapter_config_file).string()),
      [&] { return hub.locate(adapter.base, part, Hub::Organization::optional); });
}

}  // namespace

ModelFolder ModelFolder::read(const fs::path& folder) {
  if (std::error_code error; !fs::is_directory(folder, error)) {
    throw InputError("there is no folder {}; a model is a folder with a {}", folder.string(),
                     config_file);
  }
  return open(folder, Hub::from_environment());
}

ModelFolder ModelFolder::open(const std::string& model, const Hub& hub) {
  Hub wary = hub;
  wary.before_weights = [](const fs::path& config) {
    parse_config_in(config, read_text(config, max_settings_bytes));
  };
  const fs::path folder = wary.locate(model);
  const std::optional<Adapter> adapter = adapter_in(folder);
  if (!adapter) return read_whole(model, folder);

  ModelFolder result =
      is_own_base(model, folder)
          ? read_whole(model, folder)
          : read_whole(adapter->base, locate_base(folder, *adapter, wary, Hub::Part::base));
  if (is_present(folder / "adapter_model.bin") && !is_present(folder / adapter_weights_file)) {
    throw InputError("the adapter in {} is a pickle; save it as {}", folder.string(),
                     adapter_weights_file);
  }
  const Weights stored = read_safetensors(folder / adapter_weights_file);
  within(fmt::format("the base and the weights do not fit {}",
                     (folder / adapter_config_file).string()),
         [&] { apply_adapter(result, adapter->text, stored); });
  add_companions(result, folder);
  result.base_location = std::exchange(result.location, folder);
  return result;
}

bool ModelFolder::has_tokenizer() const {
  return companions.contains("tokenizer.json") || companions.contains("tokenizer.model") ||
         companions.contains("vocab.json");
}

bool ModelFolder::lacks_tokenizer() const {
  return !weights.empty() && !has_tokenizer() &&
         needs_tokenizer(config.vocabulary, parse_object(config_text));
}

void ModelFolder::note_byte_tokens() {
  Json settings = parse_object(config_text);
  if (has_tokenizer() || !needs_tokenizer(config.vocabulary, settings)) return;
  settings[byte_tokens_key] = true;
  config_text = settings.dump();
}

GenerationConfig ModelFolder::generation_config() const {
  const auto file = companions.find("generation_config.json");
  return file == companions.end() ? GenerationConfig()
                                  : GenerationConfig::read(file->second->path());
}

TextFormat ModelFolder::text_format() const {
  return location.empty() ? TextFormat() : TextFormat::read(location, base_location);
}

TokenizerFolder TokenizerFolder::open(const std::string& model, const Hub& hub) {
  const fs::path own = hub.locate(model, Hub::Part::without_weights);
  const std::optional<Adapter> adapter = adapter_in(own);
  const fs::path base = adapter && !is_own_base(model, own)
                            ? locate_base(own, *adapter, hub, Hub::Part::without_weights)
                            : own;
  TextFormat format = TextFormat::read(own, base);
  const int64_t size = format.tokenizer.size();
  const fs::path path = base / config_file;
  const bool is_tokenizer_alone = is_present(own / "tokenizer.json") && !is_present(path);
  const Json config = is_tokenizer_alone ? Json() : read_object(path);
  int64_t vocabulary = within(path.native(), [&] {
    return setting(config.contains("text_config") ? config["text_config"] : config, "vocab_size",
                   size, {1, token_ids.high + 1});
  });
  if (adapter) vocabulary = std::max(vocabulary, size);  // It may hold larger tables.
  const bool is_trained = adapter || own != model || has_whole_weights(own);
  const bool has_tokenizer =
      is_present(own / "tokenizer.json") || is_present(base / "tokenizer.json");
  return {std::move(format), vocabulary,
          is_trained && !has_tokenizer && needs_tokenizer(vocabulary, config)};
}

}  // namespace troupe::lm
