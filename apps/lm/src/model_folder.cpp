#include "troupe/lm/model_folder.hpp"

#include <algorithm>
#include <array>

#include "config_json.hpp"
#include "troupe/tensor/file.hpp"
#include "troupe/tensor/safetensors.hpp"

namespace troupe::lm {
namespace {

namespace fs = std::filesystem;

constexpr auto config_file = "config.json";
constexpr auto weights_file = "model.safetensors";
constexpr std::array companion_files{
    "tokenizer.json",        "vocab.json",        "merges.txt",
    "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json",
    "generation_config.json"};

/// Weights in such a file would otherwise be passed over for random ones, in silence. Token ids end
/// in .bin too, so of those only the usual names count.
bool looks_like_weights(const fs::path& path) {
  constexpr std::array extensions{".safetensors", ".pt", ".pth",     ".ckpt",
                                  ".gguf",        ".h5", ".msgpack", ".onnx"};
  const std::string name = path.filename();
  return std::ranges::count(extensions, path.extension()) > 0 || name.ends_with(".index.json") ||
         name.starts_with("pytorch_model") || name == "model.bin";
}

/// Also for a link that leads nowhere, which is a missing file and not an absent one.
bool present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

/// Files from a `GPT2Model` lack the prefix, and old ones carry each attention's constant masks.
Weights in_own_names(const Weights& stored, bool tied) {
  Weights weights;
  for (const auto& [name, tensor] : stored) {
    if (name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias")) continue;
    if (!is_floating(tensor.dtype)) throw InputError("the tensor '{}' is {}", name, tensor.dtype);
    const bool has_prefix = name.starts_with("transformer.") || name.starts_with("lm_head.");
    weights[has_prefix ? name : "transformer." + name] = tensor;
  }
  // A tied weight may be stored under either name, or both.
  if (auto head = tied ? weights.extract("lm_head.weight") : Weights::node_type()) {
    weights.try_emplace("transformer.wte.weight", std::move(head.mapped()));
  }
  return weights;
}

Weights read_weights(const fs::path& path, const Gpt2Config& config) {
  const Weights stored = read_safetensors(path);
  try {
    Weights weights = in_own_names(stored, config.tied);
    const std::map<std::string, Shape> wanted = tensor_shapes(make_gpt2(config));
    for (const auto& [name, shape] : wanted) find_weight(weights, name, shape);
    for (const auto& [name, tensor] : weights) {
      if (!wanted.contains(name)) throw InputError("the model has no tensor '{}'", name);
    }
    return weights;
  } catch (const InputError& error) {
    throw InputError("{} does not fit {}: {}", path.string(), config_file, error.what());
  }
}

void write_text(const fs::path& path, std::string_view text) {
  AtomicFile file(path);
  file.write(text);
  file.commit();
}

}  // namespace

ModelFolder ModelFolder::read(const fs::path& folder) {
  if (std::error_code error; !fs::is_directory(folder, error)) {
    throw InputError("there is no folder {}; a model is a folder with a {}", folder.string(),
                     config_file);
  }
  ModelFolder model;
  const InputFile file(folder / config_file);
  try {
    if (file.size() > max_config_bytes) throw InputError("it is over {} bytes", max_config_bytes);
    model.config_text = file.read(0, file.size());
    model.config = parse_config(model.config_text);
  } catch (const InputError& error) {
    throw InputError("{}: {}", file.path().string(), error.what());
  }

  for (const char* name : companion_files) {
    if (present(folder / name)) model.companions.push_back(InputFile(folder / name).path());
  }
  if (present(folder / weights_file)) {
    model.weights = read_weights(folder / weights_file, model.config);
    return model;
  }
  for (const fs::path& path : fs::directory_iterator(folder)) {
    if (!looks_like_weights(path)) continue;
    throw InputError("{} cannot be read; save the weights as one {}", path.string(), weights_file);
  }
  return model;
}

bool ModelFolder::has_tokenizer() const {
  return std::ranges::any_of(companions, [](const fs::path& path) {
    return path.filename() == "tokenizer.json" || path.filename() == "vocab.json";
  });
}

void ModelFolder::write(const fs::path& folder, const Weights& trained) const {
  fs::create_directories(folder);
  write_safetensors(folder / weights_file, trained);
  write_text(folder / config_file, format_config(config, config_text));
  for (const char* name : companion_files) {
    const auto source = std::ranges::find(companions, fs::path(name), &fs::path::filename);
    if (source == companions.end()) {
      fs::remove(folder / name);
    } else {
      const InputFile file(*source);
      write_text(folder / name, file.read(0, file.size()));
    }
  }
}

bool ModelFolder::occupies(const fs::path& folder) {
  const auto there = [&](const char* name) { return present(folder / name); };
  return there(config_file) || there(weights_file) || std::ranges::any_of(companion_files, there);
}

}  // namespace troupe::lm
