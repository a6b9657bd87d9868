#include "tokenizer/pre_tokenizer.hpp"

#include <map>

#include "text/unicode.hpp"

namespace troupe::lm {
namespace {

using Delimiter = PreTokenizer::Delimiter;
using Prefix = PreTokenizer::Prefix;

constexpr std::string_view gpt2_words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

template <class T>
T one_of(const Json& step, const char* key, const std::string& usual,
         const std::map<std::string, T>& choices) {
  const auto found = choices.find(setting(step, key, usual));
  if (found != choices.end()) return found->second;
  throw InputError("{} is {}, which is not supported", key, excerpt(member(step, key)));
}

Delimiter delimiter_of(const Json& step) {
  return one_of<Delimiter>(step, "behavior", "Isolated",
                           {{"Isolated", Delimiter::isolated},
                            {"Removed", Delimiter::removed},
                            {"MergedWithPrevious", Delimiter::joins_previous},
                            {"MergedWithNext", Delimiter::joins_next},
                            {"Contiguous", Delimiter::contiguous}});
}

PreTokenizer::Split read_metaspace(const Json& step, std::optional<bool> adds_space) {
  PreTokenizer::Split split{
      .delimiter = Delimiter::joins_next,
      .prefix = one_of<Prefix>(
          step, "prepend_scheme", "always",
          {{"never", Prefix::never}, {"first", Prefix::first}, {"always", Prefix::always}}),
      .space = required<std::string>(step, "replacement")};
  if (split.space.empty() || first_character(split.space).bytes != split.space.size()) {
    throw InputError("the replacement {} is not one character", excerpt(split.space));
  }
  if (!adds_space.value_or(setting(step, "add_prefix_space", true))) split.prefix = Prefix::never;
  if (adds_space == true && split.prefix == Prefix::never) split.prefix = Prefix::first;
  if (setting(step, "split", true)) split.pattern = Pattern::literal(split.space);
  return split;
}

PreTokenizer::Split read_split(const Json& step, std::optional<bool> adds_space) {
  const std::string type = type_of(step);
  if (type == "Metaspace") return read_metaspace(step, adds_space);
  if (type == "Split")
    return {pattern_of(step), delimiter_of(step), setting(step, "invert", false)};
  if (type == "WhitespaceSplit") return {Pattern(R"(\s+)"), Delimiter::removed};
  if (type == "Punctuation") return {Pattern(R"([!-/:-@\[-`{-~\p{P}])"), delimiter_of(step)};
  if (type == "Digits") {
    return {Pattern(setting(step, "individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)")};
  }
  if (type != "ByteLevel") refuse_step("pre_tokenizer", step);
  PreTokenizer::Split split;
  if (adds_space.value_or(setting(step, "add_prefix_space", true))) split.prefix = Prefix::always;
  if (setting(step, "use_regex", true)) split.pattern.emplace(gpt2_words);
  return split;
}

/// Whether a part stays in one word with the part before it.
bool joins(Delimiter how, bool after_delimiter, bool is_delimiter) {
  if (how == Delimiter::joins_previous) return is_delimiter && !after_delimiter;
  if (how == Delimiter::joins_next) return after_delimiter && !is_delimiter;
  return how == Delimiter::contiguous && after_delimiter == is_delimiter;
}

}  // namespace

PreTokenizer::PreTokenizer(const Json& part, std::optional<bool> adds_space) {
  for (const Json* step : steps_of(part, "pretokenizers")) {
    if (is_byte_level_) throw InputError("a pre_tokenizer after ByteLevel is not supported");
    splits_.push_back(read_split(*step, adds_space));
    is_byte_level_ = type_of(*step) == "ByteLevel";
  }
}

void PreTokenizer::each_word(std::string_view text, Place place, const TakeWord& take,
                             size_t step) const {
  if (text.empty()) return;
  if (step == splits_.size()) {
    take(text);
    return;
  }
  const Split& split = splits_[step];
  std::string respelled;
  if (split.space != " ") text = respelled = replace_all(text, " ", split.space);
  const bool wants_space = split.prefix == Prefix::always
                               ? place != Place::continuation
                               : split.prefix == Prefix::first && place == Place::start;
  if (wants_space && !text.starts_with(split.space))
    text = respelled = split.space + std::string(text);

  size_t begin = 0;  // Of the word that is not passed on yet.
  const auto end_word = [&](size_t end) {
    each_word(text.substr(begin, end - begin), place_at(begin, place), take, step + 1);
    begin = end;
  };
  bool after_delimiter = false;
  const auto add = [&](Pattern::Match part, bool is_match) {
    const bool is_delimiter = is_match != split.inverted;
    if (!joins(split.delimiter, after_delimiter, is_delimiter)) end_word(part.begin);
    if (is_delimiter && split.delimiter == Delimiter::removed) begin = part.end;
    after_delimiter = is_delimiter;
  };
  if (split.pattern) split.pattern->each_part(text, add);
  end_word(text.size());
}

}  // namespace troupe::lm
