// Writing a model's folder.

#include <algorithm>

#include "files/adapter_json.hpp"
#include "files/chat_settings.hpp"
#include "files/config_json.hpp"
#include "files/names.hpp"
#include "troupe/lm/model_folder.hpp"
#include "troupe/tensor/safetensors.hpp"

namespace troupe::lm {
namespace {

namespace fs = std::filesystem;

void write_text(const fs::path& path, std::string_view text) {
  fs::create_directories(path.parent_path());
  AtomicFile file(path);
  file.write(text);
  file.commit();
}

/// The names in `folder` that belong to a model or an adapter.
std::vector<std::string> model_files_in(const fs::path& folder) {
  constexpr std::array own{config_file, weights_file, index_file, adapter_config_file,
                           adapter_weights_file};
  std::vector<std::string> names;
  std::error_code ignored;
  for (const fs::path& path : fs::directory_iterator(folder, ignored)) {
    const std::string name = path.filename();
    const bool is_shard = name.starts_with("model-0") && name.ends_with(".safetensors");
    if (is_shard || std::ranges::count(own, name) + std::ranges::count(companion_files, name) > 0) {
      names.push_back(name);
    }
  }
  if (is_present(folder / tool_template_file)) names.emplace_back(tool_template_file);
  return names;
}

Weights adapter_of(const Weights& weights) {
  Weights adapter;
  for (const auto& [name, tensor] : weights) {
    if (is_lora(name)) adapter["base_model.model." + name] = tensor;
  }
  return adapter;
}

}  // namespace

void ModelFolder::write(const fs::path& folder, const Weights& trained) const {
  fs::create_directories(folder);
  std::vector<std::string> stale = model_files_in(folder);
  const auto replacing = [&](const std::string& name) {
    std::erase(stale, name);
    return folder / name;
  };
  TextFiles files{{config_file, format_config(config, parse_object(config_text))}};
  for (const fs::path& source : companions) {
    const InputFile file(source);
    files[companion_name(source)] = file.read(0, file.size());
  }
  if (chat_format) add_chat_settings(*chat_format, files);

  if (config.lora.rank > 0) {
    write_safetensors(replacing(adapter_weights_file), adapter_of(trained));
    files.erase(config_file);
    files[adapter_config_file] = format_adapter(config, origin);
  } else {
    write_safetensors(replacing(weights_file), trained);
  }
  for (const auto& [name, text] : files) write_text(replacing(name), text);
  for (const std::string& name : stale) fs::remove(folder / name);
}

bool ModelFolder::occupies(const fs::path& folder) { return !model_files_in(folder).empty(); }

}  // namespace troupe::lm
