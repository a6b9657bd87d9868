// Reading tokenizer.json, and what tokenizer_config.json changes in it.

#include <charconv>
#include <map>

#include "tokenizer/bpe.hpp"
#include "tokenizer/tokenizer_parts.hpp"
#include "tokenizer/unigram.hpp"

namespace troupe::lm {
namespace {

constexpr int64_t max_tokenizer_bytes = 64 << 20;
constexpr size_t max_added_tokens = 1 << 16;
constexpr size_t max_template_tokens = 256;

/// The oldest files name no type.
std::string kind_of_model(const Json& model) {
  if (model.contains("type")) return type_of(model);
  if (model.contains("merges")) return "BPE";
  return member(model, "vocab").is_array() ? "Unigram" : "unknown";
}

/// Puts what a TemplateProcessing has on either side of a text around `prefix` and `suffix`.
void read_template(const Json& step, Ids& prefix, Ids& suffix) {
  Ids before;
  int texts = 0;
  for (const Json& piece : list_member(step, "single")) {
    if (piece.contains("Sequence")) {
      ++texts;
      continue;
    }
    const auto name = required<std::string>(member(piece, "SpecialToken"), "id");
    for (const Json& id : list_member(member(member(step, "special_tokens"), name), "ids")) {
      (texts == 0 ? before : suffix).push_back(checked<int64_t>("a special id", id, token_ids));
    }
    if (before.size() + suffix.size() > max_template_tokens) {
      throw InputError("the post_processor adds more than {} tokens", max_template_tokens);
    }
  }
  if (texts != 1) throw InputError("the post_processor has the text {} times, not once", texts);
  prefix.insert(prefix.begin(), before.begin(), before.end());
}

/// What the "decoder" makes of a token of a vocabulary of characters.
class TokenDecoder {
 public:
  explicit TokenDecoder(const Json& part) {
    for (const Json* step : steps_of(part, "decoders")) {
      const std::string type = type_of(*step);
      if (type == "Metaspace") {
        add_replacement(required<std::string>(*step, "replacement"), " ");
        strips_first_space_ = member(*step, "prepend_scheme") != "never";
      } else if (type == "Replace") {
        add_replacement(required<std::string>(member(*step, "pattern"), "String"),
                        required<std::string>(*step, "content"));
      } else if (type == "Strip") {
        refuse_unless(*step, "content", " ");
        strips_first_space_ = member(*step, "start") != 0;
      } else if (type == "ByteFallback") {
        reads_bytes_ = true;
      } else if (type != "Fuse" && type != "ByteLevel") {
        refuse_step("decoder", *step);
      }
    }
  }

  bool strips_first_space() const { return strips_first_space_; }

  std::string bytes_of(std::string token) const {
    if (uint8_t byte = 0; reads_bytes_ && token.size() == 6 && token.starts_with("<0x") &&
                          *std::from_chars(&token[3], &token[5], byte, 16).ptr == '>' &&
                          token[4] != '>') {
      return {static_cast<char>(byte)};
    }
    for (const auto& [from, to] : replacements_) token = replace_all(token, from, to);
    return token;
  }

 private:
  void add_replacement(const std::string& from, const std::string& to) {
    if (from.empty() || to.size() > from.size()) {
      throw InputError("a decoder that replaces {} by {} is not supported", excerpt(from),
                       excerpt(to));
    }
    replacements_.emplace_back(from, to);
  }

  std::vector<std::pair<std::string, std::string>> replacements_;
  bool reads_bytes_ = false;
  bool strips_first_space_ = false;
};

/// The added tokens by their text. As in `tokenizers`, one that the vocabulary lacks takes the next
/// free id, whatever id its entry states, and a later entry for the same text sets its options.
class AddedList {
 public:
  struct Entry {
    AddedTokens::Token token;
    bool is_normalized = false;
  };

  AddedList(const Vocabulary& vocabulary, int64_t size)
      : vocabulary_(&vocabulary), next_id_(size) {}

  const std::map<std::string, Entry>& entries() const { return entries_; }

  void add(const Json& entry) {
    const auto content = required<std::string>(entry, "content");
    if (content.empty()) return;
    const auto known = entries_.find(content);
    int64_t id = known != entries_.end() ? known->second.token.id : vocabulary_->id_of(content);
    if (id == Vocabulary::none) id = checked<int64_t>("a token's id", next_id_++, token_ids);
    entries_[content] = {{id, setting(entry, "single_word", false), setting(entry, "lstrip", false),
                          setting(entry, "rstrip", false)},
                         setting(entry, "normalized", !setting(entry, "special", true))};
    if (entries_.size() > max_added_tokens) {
      throw InputError("it has more than {} added tokens", max_added_tokens);
    }
  }

  /// Those of added_tokens_decoder, and then any that are still missing: from added_tokens, which
  /// has the same form, and the special tokens.
  void add_from_settings(const Json& settings) {
    within("added_tokens_decoder", [&] {
      for (const Json* entry : in_order_of_ids(member(settings, "added_tokens_decoder")))
        add(*entry);
    });
    for (const Json* entry : in_order_of_ids(member(settings, "added_tokens")))
      add_if_missing(*entry);
    for (const char* role : {"bos", "eos", "unk", "sep", "pad", "cls", "mask"}) {
      add_if_missing(member(settings, fmt::format("{}_token", role)));
    }
    for (const auto& entry : settings.items()) {
      if (entry.key().ends_with("_token")) add_if_missing(entry.value());
    }
    for (const char* list : {"additional_special_tokens", "extra_special_tokens"}) {
      for (const Json& token : member(settings, list)) add_if_missing(token);
    }
  }

 private:
  static std::vector<const Json*> in_order_of_ids(const Json& entries) {
    std::map<std::pair<size_t, std::string>, const Json*> by_id;
    for (const auto& entry : entries.items())
      by_id[{entry.key().size(), entry.key()}] = &entry.value();
    std::vector<const Json*> ordered;
    ordered.reserve(by_id.size());
    for (const auto& [id, entry] : by_id) ordered.push_back(entry);
    return ordered;
  }

  void add_if_missing(const Json& token) {
    const Json& content = token.is_object() ? member(token, "content") : token;
    if (!content.is_string() || entries_.contains(content)) return;
    add(token.is_object() ? token : Json{{"content", content}});
  }

  const Vocabulary* vocabulary_;
  int64_t next_id_;
  std::map<std::string, Entry> entries_;
};

/// `transformers` applies add_prefix_space only in the tokenizer classes of particular models, and
/// does not take Llama's class for a byte-level tokenizer.
std::optional<bool> prefix_space_of(const Json& settings, const Json& pre_tokenizer) {
  const auto name = setting<std::string>(settings, "tokenizer_class", "");
  if (name == "PreTrainedTokenizerFast" || name == "TokenizersBackend" ||
      (name.empty() && member(pre_tokenizer, "type") == "Sequence") ||
      (name.starts_with("Llama") && PreTokenizer(pre_tokenizer, {}).is_byte_level())) {
    return {};
  }
  const Json& value = member(settings, "add_prefix_space");
  return value.is_null() ? std::nullopt : std::optional(checked<bool>("add_prefix_space", value));
}

}  // namespace

Tokenizer Tokenizer::read(const std::filesystem::path& path, std::string_view settings) {
  const std::string text = read_text(path, max_tokenizer_bytes);
  return within(path.native(), [&] { return parse(text, settings); });
}

Tokenizer Tokenizer::parse(std::string_view json, std::string_view settings_json) {
  const Json file = parse_object(json);
  const Json settings = parse_object(settings_json);
  const Json& model = member(file, "model");
  const std::string kind = kind_of_model(model);
  if (kind != "BPE" && kind != "Unigram") {
    throw InputError(
        "the tokenizer is {}, and only BPE and Unigram are supported; tokenize elsewhere, and give "
        "the ids as .bin",
        excerpt(kind));
  }
  refuse_unless(settings, "split_special_tokens", false);
  const std::optional<bool> adds_space = prefix_space_of(settings, member(file, "pre_tokenizer"));
  auto parts = std::make_shared<Parts>();
  parts->normalizer = {member(file, "normalizer"), adds_space.value_or(true)};
  parts->pre_tokenizer = {member(file, "pre_tokenizer"), adds_space};
  for (const Json* step : steps_of(member(file, "post_processor"), "processors")) {
    if (type_of(*step) == "TemplateProcessing") {
      read_template(*step, parts->prefix, parts->suffix);
    } else if (type_of(*step) != "ByteLevel") {
      refuse_step("post_processor", *step);
    }
  }

  const TokenDecoder decoder(member(file, "decoder"));
  const bool is_byte_level = parts->pre_tokenizer.is_byte_level();
  parts->strips_first_space = decoder.strips_first_space() && adds_space.value_or(true);
  if (kind == "BPE") {
    parts->model = std::make_unique<Bpe>(model, is_byte_level);
  } else if (is_byte_level) {
    throw InputError("Unigram after ByteLevel is not supported");
  } else {
    parts->model = std::make_unique<Unigram>(model);
  }
  for (const auto& [token, id] : parts->model->vocabulary().ids()) {
    parts->spellings[id] =
        is_byte_level ? unspell_bytes(token).value_or(token) : decoder.bytes_of(token);
  }

  AddedList added(parts->model->vocabulary(), std::ssize(member(model, "vocab")));
  for (const Json& entry : list_member(file, "added_tokens")) added.add(entry);
  within("tokenizer_config.json", [&] { added.add_from_settings(settings); });
  for (const auto& [content, entry] : added.entries()) {
    if (entry.is_normalized) {
      Place place = Place::start;
      parts->normalized_tokens.add(parts->normalizer(content, place), entry.token);
    } else {
      parts->raw_tokens.add(content, entry.token);
    }
    parts->spellings[entry.token.id] = decoder.bytes_of(content);
    parts->added_ids.insert(entry.token.id);
  }
  parts->size = 0;
  for (const auto& [id, bytes] : parts->spellings) parts->size = std::max(parts->size, id + 1);
  return Tokenizer(std::move(parts));
}

}  // namespace troupe::lm
