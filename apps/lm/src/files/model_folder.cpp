// Reading a model's folder.

#include "troupe/lm/model_folder.hpp"

#include <algorithm>

#include "files/adapter_json.hpp"
#include "files/config_json.hpp"
#include "files/names.hpp"
#include "files/shards.hpp"
#include "settings/family.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/reductions.hpp"
#include "troupe/tensor/safetensors.hpp"

namespace troupe::lm {
namespace {

namespace fs = std::filesystem;

constexpr auto byte_tokens_key = "troupe_byte_tokens";

/// A tied weight may be stored under either name, or the same under both.
void tie_head(Weights& weights, const ModelConfig& config, std::string_view parameter) {
  const std::string embedding = fmt::format("{}.{}", config.embedding_module(), parameter);
  const auto head = weights.extract(fmt::format("{}.{}", head_module, parameter));
  if (head.empty()) return;
  const auto [kept, is_alone] = weights.try_emplace(embedding, head.mapped());
  if (is_alone || equal(kept->second.read(), head.mapped().read())) return;
  throw InputError("'{}' differs from '{}', to which it is tied; set tie_word_embeddings to false",
                   head.key(), embedding);
}

/// Renames stored weights to the model's own names. Files from a model without a head lack the
/// prefix, files from PEFT or `torch.compile` have an extra prefix, and old files carry constants
/// that Troupe computes itself.
Weights in_own_names(const Weights& stored, const ModelConfig& config) {
  const std::string prefix = architecture_of(config).body + ".";
  const std::string stored_head = find_family(config.family).stored_head + ".";
  Weights weights;
  for (const auto& [key, tensor] : stored) {
    std::string name = key;
    if (name.ends_with(".attn.bias") || name.ends_with(".attention.bias") ||
        name.ends_with(".masked_bias") || name.ends_with("rotary_emb.inv_freq")) {
      continue;
    }
    if (!is_floating(tensor.dtype)) throw InputError("the tensor '{}' is {}", name, tensor.dtype);
    for (const std::string_view wrapper : {"base_model.model.", "_orig_mod."}) {
      if (name.starts_with(wrapper)) name.erase(0, wrapper.size());
    }
    if (name.starts_with(stored_head)) name.replace(0, stored_head.size() - 1, head_module);
    if (!name.starts_with(prefix) && !name.starts_with("lm_head.")) name.insert(0, prefix);
    if (!weights.emplace(name, tensor).second) throw InputError("it has '{}' twice", name);
  }
  if (config.tied) {
    for (const std::string_view parameter : {std::string_view("weight"), lora_rows}) {
      tie_head(weights, config, parameter);
    }
  }
  return weights;
}

/// Adds `stored` to the model's weights, which must then be all that its config asks for.
void add_weights(ModelFolder& model, const Weights& stored, const fs::path& config) {
  within(fmt::format("the weights do not fit {}", config.string()), [&] {
    Weights added = in_own_names(stored, model.config);
    model.weights.merge(added);
    if (!added.empty()) throw InputError("'{}' is no part of an adapter", added.begin()->first);
    const std::map<std::string, Shape> wanted = tensor_shapes(make_model(model.config));
    for (const auto& [name, shape] : wanted) find_weight(model.weights, name, shape);
    for (const auto& [name, tensor] : model.weights) {
      if (!wanted.contains(name)) throw InputError("the model has no tensor '{}'", name);
    }
  });
}

/// The tokenizer's and generation's files are copied into the saved model, so a link must not bring
/// in an unrelated file.
void refuse_outside_link(const fs::path& file, const fs::path& folder) {
  const fs::path target = fs::canonical(file);
  const fs::path home = target.parent_path();
  const bool is_in_hub_cache =
      home.filename() == "blobs" && home.parent_path().filename().native().starts_with("models--");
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

ModelFolder read_whole(const std::string& name, const fs::path& folder) {
  ModelFolder model{.origin = folder == name ? fs::canonical(folder).string() : name,
                    .location = folder};
  add_companions(model, folder);
  const fs::path config = folder / config_file;
  model.config_text = read_text(config, max_settings_bytes);
  model.config =
      within(config.native(), [&] { return parse_config(parse_object(model.config_text)); });
  if (const Weights stored = read_stored_weights(folder); !stored.empty()) {
    add_weights(model, stored, config);
  }
  return model;
}

std::optional<Adapter> adapter_in(const fs::path& folder) {
  const fs::path path = folder / adapter_config_file;
  if (!is_present(path)) return {};
  const Json json = read_object(path);
  return within(path.native(), [&] { return parse_adapter(json); });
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

Tensor with_rows(const Tensor& table, const std::vector<int64_t>& ids, const Tensor& rows) {
  const Tensor result = empty(table.shape()).copy_(table);
  for (int64_t i = 0; const int64_t id : ids) result[id].copy_(rows[i++]);
  return result;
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
  const fs::path folder = hub.locate(model);
  const std::optional<Adapter> adapter = adapter_in(folder);
  if (!adapter) return read_whole(model, folder);

  ModelFolder result =
      is_own_base(model, folder)
          ? read_whole(model, folder)
          : read_whole(adapter->base, locate_base(folder, *adapter, hub, Hub::Part::base));
  result.config.lora = adapter->lora;
  if (is_present(folder / "adapter_model.bin") && !is_present(folder / adapter_weights_file)) {
    throw InputError("the adapter in {} is a pickle; save it as {}", folder.string(),
                     adapter_weights_file);
  }
  add_weights(result, read_safetensors(folder / adapter_weights_file),
              folder / adapter_config_file);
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

ModelFolder ModelFolder::merged() const {
  ModelFolder result = *this;
  result.config.lora = {};
  const bool transposed = config.has_transposed_weights();
  std::erase_if(result.weights, [](const auto& entry) { return is_lora(entry.first); });
  for (auto& [name, weight] : result.weights) {
    const std::string projection = name.substr(0, name.rfind('.') + 1);
    const auto down = weights.find(projection + std::string(lora_a));
    if (name.ends_with(".weight") && down != weights.end()) {
      weight.read = [base = weight.read, down = down->second.read,
                     up = weights.at(projection + std::string(lora_b)).read,
                     scale = config.lora.scale(), transposed] {
        const Tensor change = matmul(up().to(DType::f32), down().to(DType::f32)) * scale;
        return base().to(DType::f32) + (transposed ? change.transpose() : change);
      };
    }
    if (const auto rows = weights.find(projection + std::string(lora_rows));
        rows != weights.end()) {
      const Lora& lora = config.lora;
      weight.read = [base = weight.read, rows = rows->second.read,
                     ids = name.starts_with(head_module)
                               ? lora.head_tokens
                               : lora.embedding_tokens] { return with_rows(base(), ids, rows()); };
    }
    weight.dtype = DType::f32;
  }
  return result;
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
  const int64_t vocabulary = within(
      path.native(), [&] { return setting(config, "vocab_size", size, {1, token_ids.high + 1}); });
  const bool is_trained = adapter || own != model || has_whole_weights(own);
  const bool has_tokenizer =
      is_present(own / "tokenizer.json") || is_present(base / "tokenizer.json");
  return {std::move(format), vocabulary,
          is_trained && !has_tokenizer && needs_tokenizer(vocabulary, config)};
}

}  // namespace troupe::lm
