#include "troupe/lm/tokenizer.hpp"

#include <random>

#include "cli.hpp"
#include "support/expect.hpp"
#include "troupe/lm/corpus.hpp"

namespace troupe::test {
namespace {

constexpr std::array tokenizer_kinds{"gpt2",    "llama", "qwen2",   "unusual",  "llama2",
                                     "mistral", "gemma", "unigram", "splitting"};

lm::Tokenizer small_tokenizer(const std::string& kind) {
  return lm::Tokenizer::read(reference("bpe/" + kind + ".json"));
}

TEST(Tokenizer, GivesTheIdsOfTheTokenizersLibrary) {
  const nlohmann::json expected = read_json(reference("bpe/expected.json"));
  for (const char* kind : tokenizer_kinds) {
    const lm::Tokenizer tokenizer = small_tokenizer(kind);
    for (size_t i = 0; const std::string text : expected.at("texts")) {
      lm::Ids ids = tokenizer.prefix();
      std::ranges::copy(tokenizer.encode(text), std::back_inserter(ids));
      EXPECT_EQ(ids, expected.at("ids").at(kind).at(i++).get<lm::Ids>()) << kind << ": " << text;
    }
  }
}

TEST(Tokenizer, FileReadInPiecesGivesTheIdsOfTheWhole) {
  const std::vector<std::string> parts{
      "the", "'s", " ",          "   ",    "\n", "\n\n", "12345", "!",       "e\u0301",
      "港",  "🌊", "<|im_end|>", "<left>", "--", "<l",   "tide",  "<right>", "Harbour Wall"};
  std::minstd_rand random(1);  // NOLINT(cert-msc51-cpp): the same text on every run.
  std::string text;
  while (text.size() < 300'000) text += parts[random() % parts.size()];
  text.insert(text.find("the", 100'000), 70'000, 'e');  // A word that is longer than a piece.
  const TempDir folder;
  write_file(folder / "text", text);
  for (const char* kind : tokenizer_kinds) {
    const lm::Tokenizer tokenizer = small_tokenizer(kind);
    const lm::DataOptions options{600, [&] { return lm::TextFormat{tokenizer}; }};
    const lm::Tokens read = lm::Corpus::read({folder / "text"}, options).stream;
    const lm::Tokens whole = lm::Corpus::of_text("", text, options).stream;
    EXPECT_TRUE(same_bits(read.read(0, read.size()), whole.read(0, whole.size()))) << kind;

    for (size_t end = 2000; end < 8000; end = text.find("the", end + 20)) {
      const std::string start = text.substr(0, text.find("the", end));
      const size_t cut = tokenizer.find_cut(start);
      ASSERT_GT(cut, 0) << kind;
      lm::Ids apart = tokenizer.encode(start.substr(0, cut));
      std::ranges::copy(tokenizer.encode_continuation(start.substr(cut)),
                        std::back_inserter(apart));
      ASSERT_TRUE(apart == tokenizer.encode(start)) << kind << " at " << cut;
    }
  }
}

TEST(Tokenizer, OtherKindsAndSettingsAreRefusedByName) {
  const nlohmann::json gpt2 = read_json(reference("bpe/gpt2.json"));
  for (const auto& [changes, cause] : std::vector<std::pair<std::string, std::string>>{
           {R"({"model": {"type": "WordPiece"}})", R"(the tokenizer is "WordPiece")"},
           {R"({"model": {"type": "Unigram"}})", "Unigram after ByteLevel"},
           {R"({"model": {"dropout": 0.1}})", "dropout is 0.1"},
           {R"({"model": {"merges": ["x"]}})", R"("x" is not a pair)"},
           {R"({"model": {"merges": ["q q"]}})", R"("qq" is not in the vocabulary)"},
           {R"({"model": {"vocab": {"a": -1}}})", "id is -1"},
           {R"({"pre_tokenizer": {"type": "BertPreTokenizer"}})", "BertPreTokenizer"},
           {R"({"normalizer": {"type": "Nmt"}})", R"(normalizer "Nmt")"},
           {R"({"normalizer": {"type": "Precompiled", "precompiled_charsmap": "/w=="}})",
            "damaged"},
           {R"({"post_processor": {"type": "RobertaProcessing"}})", "RobertaProcessing"},
           {R"({"decoder": {"type": "CTC"}})", R"(decoder "CTC")"},
       }) {
    nlohmann::json changed = gpt2;
    changed.merge_patch(nlohmann::json::parse(changes));
    EXPECT_ERROR(lm::Tokenizer::parse(changed.dump()), InputError, cause);
  }
  EXPECT_ERROR(lm::Tokenizer().encode("caf\xE9"), InputError, "not valid UTF-8, at byte 3");
}

TEST(Tokenizer, TakesAddedTokensAndThePrefixSpaceFromItsConfig) {
  const auto with = [](const std::string& kind, std::string_view settings) {
    return lm::Tokenizer::read(reference("bpe/" + kind + ".json"), settings);
  };
  const lm::Tokenizer plain = small_tokenizer("gpt2");
  const int64_t next = plain.size();
  const lm::Tokenizer added = with("gpt2", R"({"pad_token": "<pad>", "added_tokens_decoder": {
      "1000": {"content": "<b>", "lstrip": true}, "999": {"content": "<a>"}}})");
  EXPECT_EQ(added.encode("<a> <b><pad>"), lm::Ids({next, next + 1, next + 2}));

  EXPECT_EQ(with("gpt2", R"({"add_prefix_space": true})").encode("the"), plain.encode(" the"));
  const char* generic = R"({"add_prefix_space": true, "tokenizer_class": "TokenizersBackend"})";
  EXPECT_EQ(with("gpt2", generic).encode("the"), plain.encode("the"));
  for (const char* kind : {"llama2", "mistral"}) {
    const lm::Ids bare = with(kind, R"({"add_prefix_space": false})").encode("the");
    EXPECT_EQ(bare, small_tokenizer(kind).encode_continuation("the"));
    EXPECT_NE(bare, small_tokenizer(kind).encode("the"));
  }
}

TEST(Tokenizer, TakesAddedTokensFromTheFilesOfOlderFolders) {
  const TempDir folder;
  std::filesystem::copy(reference("bpe/gpt2.json"), folder / "tokenizer.json");
  write_file(folder / "added_tokens.json", R"({"<b>": 1001, "<c>": 1000})");
  write_file(folder / "tokenizer_config.json", R"({"image_token": "<a>"})");
  const int64_t next = small_tokenizer("gpt2").size();
  EXPECT_EQ(lm::TextFormat::read(folder.path()).tokenizer.encode("<c><b><a>"),
            lm::Ids({next, next + 1, next + 2}));
}

TEST(Tokenizer, NumbersExtraSpecialTokensInTheFilesOrder) {
  const TempDir folder;
  std::filesystem::copy(reference("bpe/gpt2.json"), folder / "tokenizer.json");
  write_file(folder / "tokenizer_config.json",
             R"({"extra_special_tokens": {"z_token": "<z>", "a_token": "<a>"}})");
  const int64_t next = small_tokenizer("gpt2").size();
  EXPECT_EQ(lm::TextFormat::read(folder.path()).tokenizer.encode("<z><a>"),
            lm::Ids({next, next + 1}));
}

TEST(Detokenizer, DropsThePrefixSpaceOnlyAtTheStartOfAText) {
  for (const std::string kind : {"llama2", "mistral", "gemma"}) {
    const lm::Tokenizer tokenizer = small_tokenizer(kind);
    const auto decoded = [&](bool starts_text) {
      lm::Detokenizer decoder(tokenizer, starts_text);
      std::string text;
      for (const int64_t id : tokenizer.encode("the 港  tide\n")) text += decoder.add(id);
      return text;
    };
    EXPECT_EQ(decoded(true), "the 港  tide\n");
    EXPECT_EQ(decoded(false), (kind == "gemma" ? "" : " ") + decoded(true));
  }
}

TEST(Detokenizer, GivesOnlyWholeCharacters) {
  const lm::Tokenizer tokenizer = small_tokenizer("gpt2");
  const std::string sample = read_file(reference("text/sample.txt"));
  lm::Detokenizer decoder(tokenizer);
  std::string text;
  for (const int64_t id : tokenizer.encode(sample)) text += decoder.add(id);
  EXPECT_EQ(text + decoder.finish(), sample);

  lm::Detokenizer bytes{lm::Tokenizer()};
  std::vector<std::string> pieces;
  for (const int64_t id : {0xE6, 0xB8, 0xAF, 0xE6, 0xB8, 0x41, 0xFF, 999, 0xF0}) {
    pieces.push_back(bytes.add(id));
  }
  EXPECT_EQ(pieces, Words({"", "", "港", "", "", "\uFFFDA", "\uFFFD", "", ""}));
  EXPECT_EQ(bytes.finish(), "\uFFFD");
}

}  // namespace
}  // namespace troupe::test
