#include "targets.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include "adapters/adapter_json.hpp"
#include "data/document.hpp"
#include "files/config_json.hpp"
#include "files/shards.hpp"
#include "records/record_encoder.hpp"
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
    const lm::Json settings =
        lm::parse_adapter_settings(lm::read_text(path, lm::max_settings_bytes));
    const std::string base = lm::parse_adapter_base(settings);
    const lm::ModelConfig config = lm::parse_adapter(
        settings, {.layers = 2, .family = "qwen3_moe", .settings = R"({"mlp_only_layers": [0]})"});
    lm::format_adapter(config, base);
    lm::format_adapter(config, base, "", settings);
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

const lm::TextFormat& tiny_format() {
  static const lm::TextFormat format = lm::TextFormat::read(TROUPE_REFERENCE_DIR "/qwen2");
  return format;
}

void check_labels(const lm::Ids& ids, const lm::Ids& labels) {
  const auto fits = [](int64_t id, int64_t label) { return label == id || label == ignore_index; };
  insist(std::ranges::equal(ids, labels, fits), "each id is its own label, or has none");
}

void try_records(const Path& path, lm::FileFormat format) {
  static lm::RecordEncoder encoder(tiny_format());
  const lm::Columns columns;
  const auto is_known = [&](std::string_view name) { return columns.field_of(name).has_value(); };
  lm::read_rows(path, format, is_known, [&](const lm::Row& row, const std::string&) {
    const lm::EncodedRecord record = encoder.encode(lm::parse_record(row, columns));
    check_labels(record.ids, record.labels);
  });
}

/// Any file is tried as plain text too.
void try_jsonl(const Path& path) {
  const lm::Tokenizer& tokenizer = tiny_format().tokenizer;
  lm::Ids pieces;
  lm::read_document(path, tokenizer, [&](const lm::Ids& ids) {
    pieces.insert(pieces.end(), ids.begin(), ids.end());
  });
  insist(pieces == tokenizer.encode(lm::read_text(path, INT32_MAX)), "cuts change no id");
  try_records(path, lm::FileFormat::json);
}

void try_csv(const Path& path) { try_records(path, lm::FileFormat::csv); }

void try_template(const Path& path) {
  lm::TextFormat format = tiny_format();
  format.special_tokens["bos_token"] = "<s>";
  format.chat_time = std::tm{.tm_mday = 1};
  format.use_template(path);
  static_cast<void>(lm::Json(format.chat_prompt({{"user", "é?"}})).dump());
  const lm::EncodedConversation encoded =
      lm::ChatEncoder(format).encode({.messages = {{{"role", "user"}, {"content", "é?"}},
                                                   {{"role", "assistant"}, {"content", "港!"}}},
                                      .learned = {false, true}});
  check_labels(encoded.ids, encoded.labels);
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
                                                 {"csv", through_a_file(try_csv)},
                                                 {"jsonl", through_a_file(try_jsonl)}};
  return all;
}

}  // namespace troupe::fuzz
