// Writing a model's folder.
//
// Nothing loads without config.json or adapter_config.json. So those two files are removed first
// and written last. A process that is killed in between then never leaves a loadable model that
// lacks a part, or has a part of another model.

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

constexpr std::array own_files{config_file, adapter_config_file, weights_file, index_file,
                               adapter_weights_file};

bool has_text(const fs::path& path, std::string_view text) try {
  const InputFile file(path);
  return file.size() == std::ssize(text) && file.read(0, file.size()) == text;
} catch (const InputError&) {
  return false;
}

void remove_configs(const fs::path& folder) {
  // The adapter's config goes second, or else full weights beside it would load without the
  // adapter.
  for (const char* name : {config_file, adapter_config_file}) fs::remove(folder / name);
}

/// The names in `folder` that belong to a model or an adapter.
std::vector<std::string> model_files_in(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code ignored;
  for (const fs::path& path : fs::directory_iterator(folder, ignored)) {
    const std::string name = path.filename();
    const bool is_shard = name.starts_with("model-0") && name.ends_with(".safetensors");
    if (is_shard ||
        std::ranges::count(own_files, name) + std::ranges::count(companion_files, name) > 0) {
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
  TextFiles files{{config_file, format_config(config, parse_object(config_text))}};
  for (const fs::path& source : companions) {
    const InputFile file(source);
    files[companion_name(source)] = file.read(0, file.size());
  }
  if (chat_format) add_chat_settings(*chat_format, files);

  const bool is_adapter = config.lora.rank > 0;
  if (is_adapter) {
    files.erase(config_file);
    files[adapter_config_file] = format_adapter(config, origin);
  }
  const std::string tensors_name = is_adapter ? adapter_weights_file : weights_file;
  std::vector<std::string> stale = model_files_in(folder);
  std::erase_if(stale,
                [&](const auto& name) { return name == tensors_name || files.contains(name); });

  AtomicFile tensors(folder / tensors_name);
  write_safetensors(tensors, is_adapter ? adapter_of(trained) : trained);
  const auto is_unchanged = [&](const auto& file) {
    return has_text(folder / file.first, file.second);
  };
  if (stale.empty() && std::ranges::all_of(files, is_unchanged)) {
    tensors.commit();
    return;
  }

  tensors.sync();
  std::map<std::string, AtomicFile> drafts;
  for (const auto& [name, text] : files) {
    fs::create_directories((folder / name).parent_path());
    AtomicFile& draft = drafts.try_emplace(name, folder / name).first->second;
    draft.write(text);
    draft.sync();
  }
  const auto last = drafts.extract(is_adapter ? adapter_config_file : config_file);
  remove_configs(folder);
  for (const std::string& name : stale) fs::remove(folder / name);
  tensors.commit();
  for (auto& [name, draft] : drafts) draft.commit();
  last.mapped().commit();
}

void ModelFolder::remove(const fs::path& folder, const fs::path& kept) {
  remove_configs(folder);
  for (const std::string& name : model_files_in(folder)) {
    if (std::error_code ignored; !equivalent(folder / name, kept, ignored))
      fs::remove(folder / name);
  }
}

void ModelFolder::remove_drafts(const fs::path& folder) {
  for (const char* name : own_files) AtomicFile::remove_drafts(folder / name);
  for (const char* name : companion_files) AtomicFile::remove_drafts(folder / name);
}

bool ModelFolder::is_stored_in(const fs::path& folder) const {
  std::error_code ignored;
  for (const fs::path& source : {location, base_location}) {
    for (const std::string& name : model_files_in(source)) {
      if (equivalent(canonical(source / name, ignored).parent_path(), folder, ignored)) return true;
    }
  }
  return equivalent(location, folder, ignored);
}

bool ModelFolder::occupies(const fs::path& folder) { return !model_files_in(folder).empty(); }

}  // namespace troupe::lm
