#include "files/shards.hpp"

#include "files/names.hpp"
#include "text/json.hpp"
#include "troupe/tensor/safetensors.hpp"

namespace troupe::lm {
namespace {

namespace fs = std::filesystem;

constexpr int64_t max_index_bytes = 16 << 20;
constexpr size_t max_shards = 512;

/// Throws if `path` holds weights in an unsupported format, which would otherwise be silently
/// replaced by random weights. Files of token ids end in .bin too, so only the usual names of .bin
/// weights count.
void refuse_other_weights(const fs::path& path) {
  static const std::set<std::string> pickles{".pt", ".pth", ".ckpt", ".pkl"};
  static const std::set<std::string> others{".safetensors", ".gguf", ".h5", ".msgpack", ".onnx"};
  const std::string name = path.filename();
  if (pickles.contains(extension_of(path)) || name.starts_with("pytorch_model") ||
      name == "model.bin") {
    throw InputError(
        "{} cannot be read: it is a pickle, which can run code; save the weights as {}",
        path.string(), weights_file);
  }
  if (others.contains(extension_of(path)) || name.ends_with(".index.json")) {
    throw InputError("{} cannot be read; the weights must be {}, or shards that {} lists",
                     path.string(), weights_file, index_file);
  }
}

int64_t bytes_of(const LazyTensor& tensor) {
  return tensor.shape.product() * size_of(tensor.dtype);
}

}  // namespace

std::map<std::string, std::set<std::string>> read_index(const fs::path& path) {
  const Json index = read_object(path, max_index_bytes);
  return within(path.native(), [&] {
    const Json& places = member(index, "weight_map");
    if (!places.is_object() || places.empty()) throw InputError("it has no weight_map");
    std::map<std::string, std::set<std::string>> shards;
    for (const auto& [tensor, place] : places.items()) {
      const auto file = checked<std::string>("a shard", place);
      if (file.find_first_of({'/', '\0'}) != std::string::npos ||
          extension_of(file) != ".safetensors") {
        throw InputError("{} is not a safetensors file in the same folder", excerpt(place));
      }
      shards[file].insert(tensor);
    }
    if (shards.size() > max_shards) throw InputError("it has more than {} shards", max_shards);
    return shards;
  });
}

Weights read_stored_weights(const fs::path& folder) {
  if (is_present(folder / weights_file)) {
    Weights weights = read_safetensors(folder / weights_file);
    if (weights.empty()) throw InputError("{} has no tensors", (folder / weights_file).string());
    return weights;
  }
  if (!is_present(folder / index_file)) {
    for (const fs::path& path : fs::directory_iterator(folder)) refuse_other_weights(path);
    return {};
  }
  Weights weights;
  for (const auto& [file, tensors] : read_index(folder / index_file)) {
    Weights shard = read_safetensors(folder / file);
    for (const std::string& tensor : tensors) {
      if (shard.contains(tensor)) continue;
      throw InputError("{} has no tensor '{}', though {} says so", (folder / file).string(), tensor,
                       index_file);
    }
    weights.merge(shard);
    if (!shard.empty()) {
      throw InputError("{} has the tensor '{}', and so does another shard",
                       (folder / file).string(), shard.begin()->first);
    }
  }
  return weights;
}

Shards divide_into_shards(const Weights& weights, int64_t shard_bytes) {
  int64_t total = 0;
  for (const auto& [name, tensor] : weights) total += bytes_of(tensor);
  // Any two neighbours hold more than the limit together, so this keeps to what can be read back.
  const int64_t limit = std::max<int64_t>(shard_bytes, total / int64_t{max_shards / 2} + 1);

  std::vector<Weights> parts(1);
  for (int64_t filled = 0; const auto& [name, tensor] : weights) {
    if (filled > 0 && filled + bytes_of(tensor) > limit) {
      parts.emplace_back();
      filled = 0;
    }
    parts.back()[name] = tensor;
    filled += bytes_of(tensor);
  }
  if (parts.size() == 1) return {{weights_file, weights}};
  Shards shards;
  for (size_t i = 0; i < parts.size(); ++i) {
    shards[fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, parts.size())] =
        std::move(parts[i]);
  }
  return shards;
}

std::string format_index(const Shards& shards) {
  Json places = Json::object();
  int64_t parameters = 0;
  int64_t bytes = 0;
  for (const auto& [file, weights] : shards) {
    for (const auto& [name, tensor] : weights) {
      places[name] = file;
      parameters += tensor.shape.product();
      bytes += bytes_of(tensor);
    }
  }
  const Json index{{"metadata", {{"total_parameters", parameters}, {"total_size", bytes}}},
                   {"weight_map", places}};
  return index.dump(2) + "\n";
}

bool is_shard_name(std::string_view name) {
  std::string without_digits(name);
  std::erase_if(without_digits, [](char c) { return c >= '0' && c <= '9'; });
  return name.starts_with("model-0") && without_digits == "model--of-.safetensors";
}

}  // namespace troupe::lm
