#include "targets.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include "files/adapter_json.hpp"
#include "files/config_json.hpp"
#include "files/shards.hpp"
#include "text/records.hpp"
#include "troupe/tensor/losses.hpp"
#include "troupe/tensor/safetensors.hpp"

namespace troupe::fuzz {
namespace {

using Path = std::filesystem::path;

void insist(bool holds, const char* claim) {
  if (!holds) throw std::logic_error(claim);
}

void try_safetensors(const Path& path) {
  for (const auto& [name, lazy] : read_safetensors(path)) {
    const Tensor tensor = lazy.read();
    insist(tensor.shape() == lazy.shape && tensor.dtype() == lazy.dtype, "a tensor is as listed");
  }
}

/// The settings of a model, of an adapter or of shards.
void try_config(const Path& path) {
  const lm::Json json = lm::read_object(path);
  if (json.contains("weight_map")) {
    for (const auto& [file, tensors] : lm::read_index(path)) {
      insist(Path(file).filename() == file, "a shard is in the model's folder");
    }
  } else if (json.contains("r")) {
    const lm::Adapter adapter = lm::parse_adapter(json);
    lm::format_adapter({.lora = adapter.lora}, adapter.base);
  } else {
    const lm::ModelConfig config = lm::parse_config(json);
    const std::string written = lm::format_config(config, json);
    try {
      const lm::ModelConfig again = lm::parse_config(lm::parse_object(written));
      insist(lm::format_config(again, json) == written, "a saved config is the same config");
    } catch (const InputError& error) {
      insist(false, error.what());
    }
  }
}

void try_tokenizer(const Path& path) {
  const lm::Tokenizer tokenizer = lm::Tokenizer::read(path);
  const std::string text =
      "It's 12345  abab\r\n\tcafe\u0301 <s> 港 🌊 aaaaaaaaaaaaaaaaaaaaaaaaaaaaa! ";
  lm::Detokenizer detokenizer(tokenizer);
  for (const int64_t id : tokenizer.encode(text)) {
    insist(id >= 0 && id < tokenizer.size(), "an id is in the vocabulary");
    static_cast<void>(lm::Json(detokenizer.add(id)).dump());  // Throws unless it is UTF-8.
  }
}

/// Any file is tried as plain text too.
void try_jsonl(const Path& path) {
  static const lm::TextFormat format = lm::TextFormat::read(TROUPE_REFERENCE_DIR "/qwen2");
  lm::Ids pieces;
  lm::read_document(path, format.tokenizer, [&](const lm::Ids& ids) {
    pieces.insert(pieces.end(), ids.begin(), ids.end());
  });
  insist(pieces == format.tokenizer.encode(lm::read_text(path, INT32_MAX)), "cuts change no id");
  lm::read_records(path, format, [](const lm::Record& record) {
    if (record.labels.empty()) return;
    insist(record.labels.size() == record.ids.size(), "each id has a label");
    insist(std::ranges::max(record.labels) != ignore_index, "there is something to learn");
  });
}

/// A chat template is part of a tokenizer's settings.
void try_template(const Path& path) {
  const auto chat = lm::ChatTemplate::recognize(lm::read_text(path, lm::max_settings_bytes), "<s>");
  if (!chat) throw InputError("it is not recognized");
  for (const lm::Passage& passage : chat->render({{"user", "?"}, {"assistant", "!"}})) {
    static_cast<void>(lm::Json(passage.text).dump());
  }
}

Target through_a_file(void (*read)(const Path&)) {
  return [read](std::string_view bytes) {
    const Descriptor file(::memfd_create("input", 0));
    insist(::write(file.get(), bytes.data(), bytes.size()) == std::ssize(bytes), "memory suffices");
    try {
      read(fmt::format("/proc/self/fd/{}", file.get()));
      return true;
    } catch (const InputError&) {
      return false;
    }
  };
}

}  // namespace

const std::map<std::string, Target>& targets() {
  static const std::map<std::string, Target> all{{"safetensors", through_a_file(try_safetensors)},
                                                 {"config", through_a_file(try_config)},
                                                 {"tokenizer", through_a_file(try_tokenizer)},
                                                 {"template", through_a_file(try_template)},
                                                 {"jsonl", through_a_file(try_jsonl)}};
  return all;
}

}  // namespace troupe::fuzz
