// Writing a model's folder.
//
// Nothing loads without config.json or adapter_config.json. So those two files are removed first
// and written last. A process that is killed in between then never leaves a loadable model that
// lacks a part, or has a part of another model.

#include <algorithm>

#include "adapters/adapter_json.hpp"
#include "adapters/adapter_weights.hpp"
#include "files/chat_settings.hpp"
#include "files/config_json.hpp"
#include "files/names.hpp"
#include "files/shards.hpp"
#include "troupe/lm/saving.hpp"
#include "troupe/tensor/lazy_rows.hpp"
#include "troupe/tensor/ops.hpp"
#include "troupe/tensor/safetensors.hpp"
#include "weights/expert_weights.hpp"
#include "weights/stored_names.hpp"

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
    if (is_shard_name(name) ||
        std::ranges::count(own_files, name) + std::ranges::count(companion_files, name) > 0) {
      names.push_back(name);
    }
  }
  if (is_present(folder / tool_template_file)) names.emplace_back(tool_template_file);
  return names;
}

Weights stored_adapter(const ModelFolder& model, Weights trained) {
  // A stage may have rounded the frozen ones.
  for (const std::string& name : model.config.lora.replaced_weights)
    trained[name] = model.weights.at(name);
  Weights adapter;
  for (const auto& [name, tensor] :
       in_stored_names(to_peft_form(trained, model.config), model.config, model.adapter_parts)) {
    adapter["base_model.model." + name] = tensor;
  }
  return adapter;
}

Weights stored_model(const ModelFolder& model, Weights trained) {
  split_experts(trained, model.config);
  return in_stored_names(trained, model.config, model.other_parts);
}

/// The largest magnitude among the finite elements.
Tensor largest_finite(const Tensor& x) {
  const Tensor largest = max(abs(x));
  return isfinite(largest).item<bool>() ? largest : max(where(isfinite(x), abs(x), 0));
}

/// `tensor` as `dtype`. Reading it throws where rounding would turn a number into an infinity.
LazyTensor stored_as(const std::string& name, const LazyTensor& tensor, DType dtype) {
  if (!is_floating(tensor.dtype)) return tensor;
  if (promote(tensor.dtype, dtype) == dtype) return converted(tensor, dtype);
  return map_rows(tensor, tensor.shape, dtype, [name, dtype](const Tensor& rows) {
    const Tensor largest = largest_finite(rows);
    if (isfinite(largest.to(dtype)).item<bool>()) return rows.to(dtype);
    throw InputError(
        "cannot save '{}' as {}: it has a value of magnitude {:g}, which is too large for that "
        "type; use --save-dtype {}",
        name, dtype, largest.item(), dtype == DType::f16 ? "bf16 or f32" : "f32");
  });
}

std::string_view name_in_pytorch(DType dtype) {
  if (dtype == DType::f32) return "float32";
  if (dtype == DType::bf16) return "bfloat16";
  if (dtype == DType::f16) return "float16";
  throw InputError("cannot save a model as {}; use f32, bf16 or f16", dtype);
}

/// Every file of the model but its weights and their index.
TextFiles text_files_of(const ModelFolder& model, DType dtype) {
  const bool is_multimodal = !model.other_parts.body.empty();
  TextFiles files{{config_file, format_config(model.config, parse_object(model.config_text),
                                              name_in_pytorch(dtype), is_multimodal)}};
  for (const auto& [name, file] : model.companions) files[name] = file->read(0, file->size());
  if (model.chat_format) add_chat_settings(*model.chat_format, files);
  if (model.config.lora.rank > 0) {
    files.erase(config_file);
    files[adapter_config_file] = format_adapter(
        model.config, model.origin, model.adapter_parts.body,
        model.adapter_text.empty() ? Json() : parse_adapter_settings(model.adapter_text));
  }
  return files;
}

/// Puts these files in place of the model in `folder`, once they are all whole on the disk.
void replace_model(const fs::path& folder, const Shards& shards, const TextFiles& files) {
  std::vector<std::string> stale = model_files_in(folder);
  std::erase_if(stale,
                [&](const auto& name) { return shards.contains(name) || files.contains(name); });

  std::map<std::string, AtomicFile> drafts;
  const auto draft_of = [&](const std::string& name) -> AtomicFile& {
    fs::create_directories((folder / name).parent_path());
    return drafts.try_emplace(name, folder / name).first->second;
  };
  for (const auto& [name, weights] : shards) write_safetensors(draft_of(name), weights);
  const auto is_unchanged = [&](const auto& file) {
    return has_text(folder / file.first, file.second);
  };
  if (shards.size() == 1 && stale.empty() && std::ranges::all_of(files, is_unchanged)) {
    drafts.begin()->second.commit();
    return;
  }

  for (const auto& [name, text] : files) draft_of(name).write(text);
  for (auto& [name, draft] : drafts) draft.sync();
  const auto last = drafts.extract(files.contains(config_file) ? config_file : adapter_config_file);
  remove_configs(folder);
  for (const std::string& name : stale) fs::remove(folder / name);
  for (auto& [name, draft] : drafts) draft.commit();
  last.mapped().commit();
}

}  // namespace

void save_model(const ModelFolder& model, const fs::path& folder, const Weights& trained,
                const SaveOptions& options) {
  TextFiles files = text_files_of(model, options.dtype);
  const bool is_adapter = model.config.lora.rank > 0;
  Weights weights = is_adapter ? stored_adapter(model, trained) : stored_model(model, trained);
  for (auto& [name, tensor] : weights) tensor = stored_as(name, tensor, options.dtype);
  const Shards shards = is_adapter ? Shards{{adapter_weights_file, weights}}
                                   : divide_into_shards(weights, options.shard_bytes);
  if (shards.size() > 1) files[index_file] = format_index(shards);
  replace_model(folder, shards, files);
}

void ModelFolder::write(const fs::path& folder, const Weights& trained) const {
  save_model(*this, folder, trained, {});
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
  std::error_code ignored;
  for (const fs::path& path : fs::directory_iterator(folder, ignored)) {
    const fs::path target = path.stem().stem();  // A draft is called TARGET.TAG.part.
    if (is_shard_name(target.native())) AtomicFile::remove_drafts(folder / target);
  }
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
