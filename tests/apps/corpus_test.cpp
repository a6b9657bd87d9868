// Text, token ids and folders as a corpus.

#include <gmock/gmock.h>

#include "corpora.hpp"
#include "support/expect.hpp"

namespace troupe::test {
namespace {

using namespace std::string_literals;

lm::Ids bytes_of(std::string_view text) { return lm::Tokenizer().encode(text); }

std::string as_bytes(std::u16string_view text, bool big_endian) {
  std::string bytes;
  for (const char16_t unit : text) {
    const std::string pair{static_cast<char>(unit), static_cast<char>(unit >> 8)};
    bytes += big_endian ? std::string(pair.rbegin(), pair.rend()) : pair;
  }
  return bytes;
}

TEST_F(Corpora, TextGivesTheSameTokensHoweverItWasSaved) {
  const std::u16string wide = u"A café\r\n\r\n🌊 港\r\n";
  for (const std::string& saved :
       {"A café\n\n🌊 港\n"s, "\uFEFFA café\r\n\r\n🌊 港\r\n"s, "A café\r\r🌊 港\r"s,
        as_bytes(u'\uFEFF' + wide, false), as_bytes(u'\uFEFF' + wide, true)}) {
    EXPECT_EQ(ids_of(with("mon café.TXT", saved).stream), bytes_of("A café\n\n🌊 港\n"));
  }
  EXPECT_EQ(ids_of(with("utf32", "\xFF\xFE\0\0\xE9\0\0\0"s).stream), bytes_of("é"));
}

TEST_F(Corpora, CharactersAndLineEndsMaySpanThePiecesThatAreRead) {
  for (size_t length = 65528; length < 65538; ++length) {
    const std::string start(length, 'x');
    EXPECT_TRUE(ids_of(with("a", start + "🌊\r\n").stream) == bytes_of(start + "🌊\n"));
    const std::u16string wide = u'\uFEFF' + std::u16string(length / 2, u'x') + u"🌊\r\n";
    EXPECT_TRUE(ids_of(with("b", as_bytes(wide, false)).stream) ==
                bytes_of(start.substr(0, length / 2) + "🌊\n"));
  }
}

TEST_F(Corpora, RecordsGiveTheSameTokensHoweverTheyWereSaved) {
  for (const std::string& saved : {
           "{\"text\": \"é\"}\n{\"text\": \"b\"}\n"s,
           "\uFEFF{\"text\": \"\\u00e9\"}\r\n \r\n\r\n\uFEFF{\"id\": 2, \"text\": \"b\"}"s,
           as_bytes(u"\uFEFF{\"text\":\"é\"}\r\n{\"text\":\"\"}\r\n{\"text\":\"b\"}\r\n", false),
       }) {
    EXPECT_EQ(ids_of(with("my data.JSONL", saved).ids), bytes_of("é\0b\0"s));
  }
}

TEST_F(Corpora, FolderIsItsFilesInOrderEachEndingInEos) {
  write_file(folder / "b/inner.txt", "3");
  write_file(folder / "a.txt", "1");
  write_file(folder / "a2.bin", "2\0"s);
  write_file(folder / "c.md", "4");
  write_file(folder / "d.txt", "");
  write_file(folder / ".git/index", "\0"s);
  write_file(folder / ".DS_Store", "\0"s);
  const lm::Tokens tokens = read({folder.path()}).stream;
  EXPECT_EQ(ids_of(tokens), lm::Ids({'1', 0, '2', '3', 0, '4', 0}));
  EXPECT_EQ(ids_of(tokens.slice(1, 3)), lm::Ids({0, '2', '3'}));
}

TEST_F(Corpora, WithoutDetectionATableIsProseAndAFolderIsWhole) {
  options.detects = false;
  write_file(folder / "README.md", "1");
  write_file(folder / "test.csv", "text,id\na,2\n");
  EXPECT_EQ(ids_of(read({folder.path()}).stream), bytes_of("1\0text,id\na,2\n\0"s));
}

TEST_F(Corpora, BrokenTextIsNamedWithItsCause) {
  EXPECT_ERROR(with("a.txt", "version https://git-lfs.github.com"), InputError, "Git LFS pointer");
  EXPECT_ERROR(with("a.txt", "\n\xE6\xB8"), InputError, "a.txt, line 2: the byte 0xe6");
  EXPECT_ERROR(with("a.txt", as_bytes(u"no mark", false)), InputError, "UTF-16");
}

TEST_F(Corpora, TextThatStartsWithBosGetsNoSecond) {
  use_model("llama");
  const lm::Ids plain = ids_of(with("a.txt", "Tide").stream);
  ASSERT_EQ(plain.front(), format.tokenizer.id_of("<|begin_of_text|>"));
  EXPECT_EQ(ids_of(with("a.txt", "<|begin_of_text|>Tide").stream), plain);
  for (const char* record : {R"({"text": "<|begin_of_text|>Tide"})",
                             R"({"prompt": "<|begin_of_text|>Tide", "completion": "s"})"}) {
    EXPECT_EQ(std::ranges::count(ids_of(with("a.jsonl", record).ids), plain.front()), 1) << record;
  }
}

TEST(Tokens, AreLittleEndianIdsAsWideAsTheVocabularyNeeds) {
  const TempDir folder;
  write_file(folder / "ids", "\xFF\1\1\0"s);
  EXPECT_EQ(ids_of(lm::Tokens::open(folder / "ids", 65536)), lm::Ids({511, 1}));
  EXPECT_EQ(ids_of(lm::Tokens::open(folder / "ids", 70000)), lm::Ids({66047}));
  EXPECT_ERROR(lm::Tokens::open(folder / "ids", 511), InputError, "token 0 has the id 511");
}

TEST_F(Corpora, PointerIsNotTakenForIds) {
  EXPECT_ERROR(with("a.bin", "version https://git-lfs.github.com/spec/v1\n"), InputError,
               "Git LFS pointer");
  write_file(folder / "a.bin", "\x1F\x8B");
  EXPECT_EQ(ids_of(lm::Tokens::open(folder / "a.bin", 65536)), lm::Ids({0x8B1F}));
}

TEST(TokenizeCommand, ReplacesAFileOnlyWhenAskedAndNeverWritesIntoItsData) {
  const TempDir folder;
  write_file(folder / "books/a.txt", "a");
  write_file(folder / "ids.bin", "kept");
  const auto tokenize = [&](const std::string& line, const std::string& out) {
    return words(line, {"--data", folder / "books/", "--out", folder / out});
  };
  expect_one_line(tokenize("tokenize --overwrite", "books/ids.bin"), 2, "part of --data");
  expect_one_line(tokenize("tokenize", "ids.bin"), 2, "pass --overwrite");
  create_directory(folder / "shelf.bin");
  expect_one_line(tokenize("tokenize --overwrite", "shelf.bin"), 2, "it is a folder");
  EXPECT_EQ(read_file(folder / "ids.bin"), "kept");
  troupe_json(tokenize("tokenize --overwrite", "ids.bin"));
  EXPECT_EQ(read_file(folder / "ids.bin"), "a\0\0\0"s);
}

TEST(TokenizeCommand, SavedIdsAreThoseThatItPrints) {
  const TempDir folder;
  const auto tokenize = [](const std::filesystem::path& data, const Words& more = {}) {
    Words arguments{"tokenize", "--model", reference("llama"), "--data", data};
    arguments.insert(arguments.end(), more.begin(), more.end());
    return troupe_json(arguments);
  };
  const nlohmann::json ids = tokenize(reference("text/sample.txt"));
  EXPECT_EQ(ids, read_json(reference("bpe/expected.json")).at("ids").at("llama").at(0));
  tokenize(reference("text/sample.txt"), {"--out", folder / "ids.bin"});
  EXPECT_EQ(tokenize(folder / "ids.bin"), ids);
  EXPECT_EQ(tokenize(reference("text/chats.jsonl"), {"--labels"}),
            read_json(reference("llama/expected.json")).at("chat_labels"));
}

TEST(TokenizeCommand, ModelWithAnotherTokenizerTakesIdsButNotText) {
  const TempDir model;
  std::filesystem::copy(reference_gpt2(), model.path());
  write_file(model / "tokenizer.model", "");
  const auto eval = [&](const std::filesystem::path& data) {
    return words("eval --stages 1 --json", {"--model", model.path(), "--data", data});
  };
  expect_one_line(eval(reference("text/sample.txt")), 2, "tokenizer.model but no tokenizer.json");
  EXPECT_EQ(troupe_json(eval(model / "tokens.bin")).at("tokens"), 57 * 23);
}

}  // namespace
}  // namespace troupe::test
