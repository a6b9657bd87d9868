// Reading tokenizer.json.

#include <map>

#include "text/json.hpp"
#include "tokenizer/tokenizer_parts.hpp"

namespace troupe::lm {
namespace {

constexpr int64_t max_tokenizer_bytes = 64 << 20;
constexpr size_t max_tokenizer_steps = 16;
constexpr size_t max_added_tokens = 1 << 16;
constexpr size_t max_template_tokens = 256;

constexpr std::string_view gpt2_words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

std::string type_of(const Json& step) { return required<std::string>(step, "type"); }

[[noreturn]] void refuse_step(std::string_view part, const Json& step) {
  throw InputError("the {} {} is not supported", part, excerpt(member(step, "type")));
}

/// The steps of a part that is null, one step, or a Sequence of those under `key`.
std::vector<const Json*> steps_of(const Json& part, const char* key) {
  if (part.is_null()) return {};
  if (type_of(part) != "Sequence") return {&part};
  std::vector<const Json*> steps;
  for (const Json& inner : list_member(part, key)) {
    std::ranges::copy(steps_of(inner, key), std::back_inserter(steps));
    if (steps.size() > max_tokenizer_steps) {
      throw InputError("it has more than {} {}", max_tokenizer_steps, key);
    }
  }
  return steps;
}

void check_kind(const Json& json) {
  const Json& model = member(json, "model");
  // The oldest files name no type.
  auto kind = setting<std::string>(model, "type", model.contains("merges") ? "BPE" : "unknown");
  if (kind == "BPE") {
    const auto steps = steps_of(member(json, "pre_tokenizer"), "pretokenizers");
    const auto is_byte_level = [](const Json* step) { return type_of(*step) == "ByteLevel"; };
    if (setting(model, "byte_fallback", false)) {
      kind = "SentencePiece BPE with byte_fallback";
    } else if (std::ranges::none_of(steps, is_byte_level)) {
      kind = "BPE without a ByteLevel pre_tokenizer";
    } else {
      return;
    }
  }
  throw InputError(
      "the tokenizer is {}, and only byte-level BPE is supported; tokenize elsewhere, and give "
      "the ids as .bin",
      kind.substr(0, 60));
}

std::vector<Normalization> read_normalizer(const Json& part) {
  using enum Normalization;
  static const std::map<std::string, Normalization> known{
      {"NFC", nfc}, {"NFD", nfd}, {"NFKC", nfkc}, {"NFKD", nfkd}, {"Lowercase", lowercase}};
  std::vector<Normalization> forms;
  for (const Json* step : steps_of(part, "normalizers")) {
    const auto found = known.find(type_of(*step));
    if (found == known.end()) refuse_step("normalizer", *step);
    forms.push_back(found->second);
  }
  return forms;
}

Split read_split(const Json& step, bool is_last) {
  const std::string type = type_of(step);
  if (is_last != (type == "ByteLevel")) {
    throw InputError("a pre_tokenizer after ByteLevel is not supported");
  }
  if (is_last) {
    Split split{.adds_space = setting(step, "add_prefix_space", true)};
    if (setting(step, "use_regex", true)) split.pattern.emplace(gpt2_words);
    return split;
  }
  if (type == "Digits") {
    return {Pattern(setting(step, "individual_digits", false) ? "\\p{N}" : "\\p{N}+")};
  }
  if (type != "Split") refuse_step("pre_tokenizer", step);
  const Json& pattern = member(step, "pattern");
  Split split{pattern.contains("String")
                  ? Pattern::literal(required<std::string>(pattern, "String"))
                  : Pattern(required<std::string>(pattern, "Regex"))};
  if (member(step, "behavior") == "Removed") {
    (setting(step, "invert", false) ? split.keeps_gaps : split.keeps_matches) = false;
  } else {
    refuse_unless(step, "behavior", "Isolated");
  }
  return split;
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

}  // namespace

Tokenizer Tokenizer::read(const std::filesystem::path& path) {
  const std::string text = read_text(path, max_tokenizer_bytes);
  return within(path.native(), [&] { return parse(text); });
}

Tokenizer Tokenizer::parse(std::string_view json) {
  const Json file = parse_object(json);
  check_kind(file);
  auto parts = std::make_shared<Parts>();
  parts->normalizer = read_normalizer(member(file, "normalizer"));
  const auto splits = steps_of(member(file, "pre_tokenizer"), "pretokenizers");
  for (const Json* step : splits) parts->splits.push_back(read_split(*step, step == splits.back()));
  for (const Json* step : steps_of(member(file, "post_processor"), "processors")) {
    if (type_of(*step) == "TemplateProcessing") {
      read_template(*step, parts->prefix, parts->suffix);
    } else if (type_of(*step) != "ByteLevel") {
      refuse_step("post_processor", *step);
    }
  }
  for (const Json* step : steps_of(member(file, "decoder"), "decoders")) {
    if (type_of(*step) != "ByteLevel") refuse_step("decoder", *step);
  }

  parts->spellings.clear();
  parts->bpe = Bpe(member(file, "model"), parts->spellings);
  const Json::array_t& added = list_member(file, "added_tokens");
  if (added.size() > max_added_tokens) {
    throw InputError("it has more than {} added tokens", max_added_tokens);
  }
  for (const Json& entry : added) {
    const auto content = required<std::string>(entry, "content");
    const AddedTokens::Token token{
        required<int64_t>(entry, "id", token_ids), setting(entry, "single_word", false),
        setting(entry, "lstrip", false), setting(entry, "rstrip", false)};
    if (setting(entry, "normalized", false)) {
      parts->normalized_tokens.add(parts->normalize(content), token);
    } else {
      parts->raw_tokens.add(content, token);
    }
    parts->spellings[token.id] = content;
    parts->added_ids.insert(token.id);
  }
  parts->size = 0;
  for (const auto& [id, bytes] : parts->spellings) parts->size = std::max(parts->size, id + 1);
  return Tokenizer(std::move(parts));
}

}  // namespace troupe::lm
