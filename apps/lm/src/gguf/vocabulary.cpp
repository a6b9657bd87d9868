// llama.cpp has two kinds of BPE. "gpt2" merges bytes, within words that one of its built-in
// patterns cuts. "llama" is SentencePiece's, which merges the pair whose token has the best score.

#include "gguf/vocabulary.hpp"

#include <algorithm>
#include <set>

#include "text/json.hpp"
#include "tokenizer/steps.hpp"

namespace troupe::lm {
namespace {

enum GgufTokenType : uint8_t {
  normal_token = 1,
  control_token = 3,
  user_token = 4,
  unused_token = 5,
  byte_token = 6
};

[[noreturn]] void refuse_tokenizer(std::string_view part) {
  throw InputError("cannot export this tokenizer: llama.cpp does not have its {}", part);
}

/// llama.cpp's name for a way to cut a text into words.
std::string pattern_name(const Json& tokenizer) {
  std::string steps;
  for (const Json* step : steps_of(member(tokenizer, "pre_tokenizer"), "pretokenizers")) {
    if (member(*step, "add_prefix_space") == true) refuse_tokenizer("space before a text");
    if (type_of(*step) == "ByteLevel") {
      steps += setting(*step, "use_regex", true) ? "GPT-2" : "";
    } else if (member(*step, "individual_digits") == true) {
      steps += "digits, ";
    } else if (member(*step, "behavior") == "Isolated") {
      steps += setting<std::string>(member(*step, "pattern"), "Regex", "?");
    } else {
      steps += "?";
    }
  }
  const auto with_digits = [](std::string_view count) {
    return fmt::format(
        R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
        count);
  };
  // The name also says whether a word that is a token skips the merges.
  const std::map<std::pair<std::string, bool>, std::string> names{
      {{"GPT-2", false}, "gpt-2"},
      {{"digits, GPT-2", false}, "smollm"},
      {{with_digits("{1,3}"), true}, "llama-bpe"},
      {{with_digits(""), false}, "qwen2"}};
  const auto found =
      names.find({steps, setting(member(tokenizer, "model"), "ignore_merges", false)});
  if (found == names.end()) refuse_tokenizer("pre_tokenizer");
  return found->second;
}

void check_normalizer(const Json& tokenizer, bool is_byte_level, std::vector<std::string>& notes) {
  for (const Json* step : steps_of(member(tokenizer, "normalizer"), "normalizers")) {
    const bool marks_spaces = member(*step, "prepend") == "▁" || member(*step, "content") == "▁";
    if (type_of(*step) == "NFC") {
      notes.emplace_back("llama.cpp does not normalize text, so give it text in Unicode's NFC");
    } else if (is_byte_level || !marks_spaces) {
      refuse_tokenizer("normalizer");
    }
  }
}

/// A tokenizer.json in which each byte is a token, spelled as GPT-2 spells it.
Json tokenizer_of_bytes() {
  Json vocabulary;
  for (int byte = 0, unprintable = 256; byte < 256; ++byte) {
    const bool is_printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
    vocabulary[Json::parse(fmt::format(R"("\u{:04x}")", is_printable ? byte : unprintable++))
                   .get<std::string>()] = byte;
  }
  return {{"model", {{"vocab", vocabulary}}}, {"pre_tokenizer", {{"type", "ByteLevel"}}}};
}

std::vector<std::pair<std::string, std::string>> merges_of(const Json& bpe) {
  std::vector<std::pair<std::string, std::string>> merges;
  for (const Json& merge : list_member(bpe, "merges")) {
    if (merge.is_array()) {
      merges.emplace_back(merge[0], merge[1]);
    } else {
      const auto& both = merge.get_ref<const std::string&>();
      merges.emplace_back(both.substr(0, both.find(' ')), both.substr(both.find(' ') + 1));
    }
  }
  return merges;
}

/// A token's score is better the earlier a merge makes it.
std::vector<float> scores_of(const Json& bpe, int64_t size) {
  const auto merges = merges_of(bpe);
  std::vector<float> scores(size, -1e9);
  for (int64_t rank = std::ssize(merges) - 1; rank >= 0; --rank) {
    const Json& id = member(member(bpe, "vocab"), merges[rank].first + merges[rank].second);
    if (id.is_number()) scores.at(id) = static_cast<float>(-rank);
  }
  return scores;
}

void add_token_list(GgufFile& file, const Json& json, const TextFormat& format, int64_t size,
                    bool is_byte_level) {
  std::vector<std::string> tokens(size);
  std::vector<int32_t> types(size, unused_token);
  for (int64_t id = 0; id < size; ++id) tokens[id] = fmt::format("[PAD{}]", id);
  for (const auto& [text, id] : member(member(json, "model"), "vocab").items()) {
    const bool is_byte =
        !is_byte_level && text.size() == 6 && text.starts_with("<0x") && text.ends_with('>');
    tokens.at(id) = text;
    types.at(id) = is_byte ? byte_token : normal_token;
  }
  std::set<std::string> plain;  // llama.cpp prints these, and hides the other added tokens.
  for (const Json& token : list_member(json, "added_tokens")) {
    if (member(token, "special") == false) plain.insert(required<std::string>(token, "content"));
  }
  for (int64_t id = 0; id < size; ++id) {
    if (!format.tokenizer.is_added(id)) continue;
    if (types[id] == unused_token) tokens[id] = format.tokenizer.bytes_of(id);
    types[id] = plain.contains(tokens[id]) ? user_token : control_token;
  }
  file.metadata["tokenizer.ggml.tokens"] = std::move(tokens);
  file.metadata["tokenizer.ggml.token_type"] = std::move(types);
}

/// llama.cpp needs one, even where it is never used.
int64_t bos_of(const TextFormat& format) {
  if (!format.tokenizer.prefix().empty()) return format.tokenizer.prefix().front();
  const auto named = format.special_tokens.find("bos_token");
  if (named == format.special_tokens.end()) return format.required_eos();
  return format.tokenizer.id_of(named->second).value_or(format.required_eos());
}

// llama.cpp stops at three tokens that the file names. A template's `eos_token` is the first.
void add_special_tokens(GgufFile& file, const TextFormat& format, int64_t size,
                        std::vector<std::string>& notes) {
  const Tokenizer& tokenizer = format.tokenizer;
  if (tokenizer.prefix().size() > 1 || !tokenizer.suffix().empty())
    refuse_tokenizer("post_processor");
  if (format.required_eos() >= size) {
    throw InputError("cannot export the EOS token {} with a vocabulary of {}",
                     format.required_eos(), size);
  }
  file.metadata["tokenizer.ggml.add_bos_token"] = !tokenizer.prefix().empty();
  file.metadata["tokenizer.ggml.add_eos_token"] = false;
  file.metadata["tokenizer.ggml.bos_token_id"] = bos_of(format);

  Ids stops{format.required_eos()};
  for (const int64_t id : format.stops()) {
    if (id < size && std::ranges::count(stops, id) == 0) stops.push_back(id);
  }
  constexpr std::array keys{"eos", "eot", "eom"};
  for (size_t i = 0; i < std::min(keys.size(), stops.size()); ++i) {
    file.metadata[fmt::format("tokenizer.ggml.{}_token_id", keys.at(i))] = stops[i];
  }
  if (stops.size() > keys.size())
    notes.emplace_back("the file names only the first three of the model's stop tokens");
}

// llama.cpp gives a template the file's BOS, where the model may name none.
void add_templates(GgufFile& file, const TextFormat& format, std::vector<std::string>& notes) {
  const bool names_bos = format.special_tokens.contains("bos_token");
  const std::string start = names_bos ? "" : "{% set bos_token = '' %}";
  file.metadata["tokenizer.chat_template"] = start + format.chat.source;
  if (!format.chat.tool_source.empty()) {
    file.metadata["tokenizer.chat_template.tool_use"] = start + format.chat.tool_source;
  }
  if (!names_bos && !format.tokenizer.prefix().empty()) {
    notes.emplace_back(
        "llama.cpp starts a chat with the tokenizer's BOS, which the template does not write");
  }
}

// llama.cpp strips the space after added tokens if, and only if, the model's name has "Phi-3" in
// it. It then looks up four tokens that must be there.
void add_name(GgufFile& file, const Json& json, const Tokenizer& tokenizer, bool is_byte_level,
              std::vector<std::string>& notes) {
  const auto any_has = [&](const char* flag) {
    return std::ranges::any_of(list_member(json, "added_tokens"),
                               [&](const Json& token) { return member(token, flag) == true; });
  };
  const bool is_like_phi =
      any_has("rstrip") &&
      std::ranges::all_of(std::array{"<unk>", "<s>", "</s>", "<|endoftext|>"},
                          [&](const char* text) { return tokenizer.id_of(text).has_value(); });
  file.metadata["general.name"] = std::string(is_like_phi ? "Phi-3, from Troupe" : "From Troupe");
  const bool normalizes =
      !is_byte_level && any_has("normalized") && !member(json, "normalizer").is_null();
  if ((any_has("rstrip") && !is_like_phi) || any_has("lstrip") || any_has("single_word") ||
      normalizes) {
    notes.emplace_back(
        "llama.cpp ignores lstrip, rstrip, single_word and normalized in added tokens, so a text "
        "with such a token may get other ids");
  }
}

/// llama.cpp's SentencePiece merges across a whole text, and needs a token for every byte.
void add_sentence_piece(GgufFile& file, const Json& json, const Tokenizer& tokenizer, int64_t size,
                        std::vector<std::string>& notes) {
  const Json& bpe = member(json, "model");
  const bool adds_space = tokenizer.encode("a") != tokenizer.encode_continuation("a");
  for (const Json* step : steps_of(member(json, "pre_tokenizer"), "pretokenizers")) {
    const bool marks_spaces = type_of(*step) == "Metaspace" && member(*step, "split") == false;
    // Gemma splits at spaces, which its normalizer has already replaced.
    if (!marks_spaces && member(member(*step, "pattern"), "String") != " ")
      refuse_tokenizer("pre_tokenizer");
    if (marks_spaces && adds_space) {
      notes.emplace_back(
          "llama.cpp puts a space after each special token and before a text's own first space, "
          "where this tokenizer puts none");
    }
  }
  for (int byte = 0; byte < 256; ++byte) {
    const Json& vocabulary = member(bpe, "vocab");
    if (!vocabulary.contains(fmt::format("<0x{:02X}>", byte)) &&
        (byte >= 128 || !vocabulary.contains(std::string(1, static_cast<char>(byte))))) {
      refuse_tokenizer("byte_fallback without a token for every byte");
    }
  }
  if (list_member(bpe, "merges").empty()) refuse_tokenizer("BPE without merges");
  file.metadata["tokenizer.ggml.scores"] = scores_of(bpe, size);
  file.metadata["tokenizer.ggml.add_space_prefix"] = adds_space;
}

}  // namespace

void add_gguf_vocabulary(GgufFile& file, const ModelFolder& model,
                         std::vector<std::string>& notes) {
  if (model.lacks_tokenizer()) throw InputError("cannot export a model without its tokenizer.json");
  const TextFormat format = model.text_format();  // This has checked the tokenizer's file.
  const int64_t size = model.config.vocabulary;
  if (format.tokenizer.size() > size) {
    throw InputError("cannot export a tokenizer of {} tokens with a model of {}",
                     format.tokenizer.size(), size);
  }
  const auto source = model.companions.find("tokenizer.json");
  const Json json = source == model.companions.end()
                        ? tokenizer_of_bytes()
                        : parse_object(source->second->read(0, source->second->size()));
  const Json& bpe = member(json, "model");
  if (!member(bpe, "vocab").is_object()) refuse_tokenizer("Unigram model");
  const bool is_byte_level = member(bpe, "byte_fallback") != true;
  check_normalizer(json, is_byte_level, notes);
  add_token_list(file, json, format, size, is_byte_level);
  add_special_tokens(file, format, size, notes);
  add_templates(file, format, notes);
  add_name(file, json, format.tokenizer, is_byte_level, notes);

  file.metadata["tokenizer.ggml.model"] = std::string(is_byte_level ? "gpt2" : "llama");
  if (!is_byte_level) {
    add_sentence_piece(file, json, format.tokenizer, size, notes);
    return;
  }
  std::vector<std::string> merges;
  for (const auto& [left, right] : merges_of(bpe))
    merges.push_back(fmt::format("{} {}", left, right));
  file.metadata["tokenizer.ggml.merges"] = std::move(merges);
  file.metadata["tokenizer.ggml.pre"] = pattern_name(json);
}

}  // namespace troupe::lm
