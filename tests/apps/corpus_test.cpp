#include "troupe/lm/corpus.hpp"

#include <gmock/gmock.h>

#include "cli.hpp"
#include "support/expect.hpp"
#include "troupe/tensor/losses.hpp"

namespace troupe::test {
namespace {

using namespace std::string_literals;

lm::Ids ids_of(const lm::Tokens& tokens) {
  return tokens.read(0, tokens.size()).to_vector<int64_t>();
}

lm::Ids bytes_of(std::string_view text) { return lm::Tokenizer().encode(text); }

std::string as_bytes(std::u16string_view text, bool big_endian) {
  std::string bytes;
  for (const char16_t unit : text) {
    const std::string pair{static_cast<char>(unit), static_cast<char>(unit >> 8)};
    bytes += big_endian ? std::string(pair.rbegin(), pair.rend()) : pair;
  }
  return bytes;
}

class Corpora : public testing::Test {
 protected:
  lm::Corpus read(const std::filesystem::path& path) {
    return lm::Corpus::read(path, 509, [this] { return format; });
  }

  lm::Corpus with(const std::string& name, const std::string& contents) {
    write_file(folder / name, contents);
    return read(folder / name);
  }

  TempDir folder;
  lm::TextFormat format;
};

TEST_F(Corpora, TextGivesTheSameTokensHoweverItWasSaved) {
  const std::u16string wide = u"A café\r\n\r\n🌊 港\r\n";
  for (const std::string& saved :
       {"A café\n\n🌊 港\n"s, "\uFEFFA café\r\n\r\n🌊 港\r\n"s, "A café\r\r🌊 港\r"s,
        as_bytes(u'\uFEFF' + wide, false), as_bytes(u'\uFEFF' + wide, true), as_bytes(wide, false),
        as_bytes(wide, true)}) {
    EXPECT_EQ(ids_of(with("mon café.TXT", saved).stream), bytes_of("A café\n\n🌊 港\n"));
  }
  EXPECT_EQ(ids_of(with("utf32", "\xFF\xFE\0\0\xE9\0\0\0"s).stream), bytes_of("é"));
}

TEST_F(Corpora, CharactersAndLineEndsMaySpanThePiecesThatAreRead) {
  for (size_t length = 65528; length < 65538; ++length) {
    const std::string start(length, 'x');
    EXPECT_TRUE(ids_of(with("a", start + "🌊\r\n").stream) == bytes_of(start + "🌊\n"));
    const std::u16string wide = std::u16string(length / 2, u'x') + u"🌊\r\n";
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
    EXPECT_EQ(ids_of(with("my data.JSONL", saved).stream), bytes_of("é\0b\0"s));
  }
}

TEST_F(Corpora, FolderIsItsFilesInOrderEachEndingInEos) {
  write_file(folder / "b/inner.jsonl", R"({"text": "3"})");
  write_file(folder / "a.txt", "1");
  write_file(folder / "a2.bin", "2\0"s);
  write_file(folder / "c.md", "4");
  write_file(folder / "d.txt", "");
  write_file(folder / ".git/index", "\0"s);
  write_file(folder / ".DS_Store", "\0"s);
  const lm::Tokens tokens = read(folder.path()).stream;
  EXPECT_EQ(ids_of(tokens), lm::Ids({'1', 0, '2', '3', 0, '4', 0}));
  EXPECT_EQ(ids_of(tokens.slice(1, 3)), lm::Ids({0, '2', '3'}));
}

TEST_F(Corpora, BrokenFileIsNamedWithItsLineAndCause) {
  for (const auto& [line, cause] : std::vector<std::pair<std::string, std::string>>{
           {R"({"text": "a)", "it is not valid JSON: parse error at column 12"},
           {R"([{"text": "a"}])", "JSON Lines has one whole object on each line"},
           {R"("a")", "it is not a JSON object"},
           {R"({"Text": "a"})", "a record needs text, or prompt and completion, or messages"},
           {R"({"text": 7})", "text is 7, but must be a string"},
           {R"({"text": "a", "text": "b"})", R"(it has the key "text" twice)"},
           {R"({"text": "a", "completion": "b"})", "it has both text and completion"},
           {R"({"completion": "b"})", "prompt is null"},
           {R"({"messages": [{"role": "bot", "content": ""}]})", R"(message 1: role is "bot")"},
           {R"({"messages": [{"role": "user", "content": ""}]})", "no message is the assistant's"},
           {R"({"messages": [{"role": "assistant", "content": ""}]})", "messages need a model"},
           {"{\"text\": " + std::string(99, '['), "it nests more than 32 deep"},
           {"{\"text\": \"caf\xE9\"}", "the byte 0xe9 is not valid UTF-8"},
           {"\0"s, "it has a NUL character"},
           {std::string((16 << 20) + 1, ' '), "it is over 16777216 bytes"},
       }) {
    EXPECT_ERROR(with("data.jsonl", "{\"text\": \"a\"}\r\n\r\n" + line + "\n"), InputError,
                 "data.jsonl, line 3: " + cause);
  }
  EXPECT_ERROR(with("a.txt", "\x1F\x8B\b"), InputError, "a.txt is compressed with gzip");
  EXPECT_ERROR(with("a.txt", "version https://git-lfs.github.com"), InputError, "Git LFS pointer");
  EXPECT_ERROR(with("a.txt", "\n\xE6\xB8"), InputError, "a.txt, line 2: the byte 0xe6");
}

TEST_F(Corpora, LossCoversOnlyCompletionsAndTheirEos) {
  const lm::Corpus corpus = with("a.jsonl", R"({"prompt": "ab", "completion": "c"}
                                               {"prompt": "abc", "completion": "def"}
                                               {"prompt": "abcde", "completion": "f"})");
  const lm::Samples samples(corpus, 4);
  const auto row = [](const Batch& batch) { return batch.tensor().to_vector<int64_t>(); };
  ASSERT_EQ(samples.size(), 2);
  EXPECT_EQ(row(samples.get(0).input), lm::Ids({'a', 'b', 'c', 0}));
  EXPECT_EQ(row(samples.get(0).target), lm::Ids({ignore_index, 'c', 0, ignore_index}));
  EXPECT_EQ(row(samples.get(1).target), lm::Ids({ignore_index, ignore_index, 'd', 'e'}));
  EXPECT_EQ(corpus.split(0.3).second.tokens(), 7);

  const Outcome outcome =
      run_troupe(words("train --steps 1 --batch 2 --seq 4", {"--data", folder / "a.jsonl"}));
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.err,
              testing::HasSubstr("2 of 3 records are longer than --seq 4: 1 cut short, and 1 left "
                                 "out with nothing to learn; the longest needs --seq 6\n"));
}

TEST_F(Corpora, ConversationsAreWrittenAsTheModelsTemplateWritesThem) {
  for (const std::string family : {"llama", "qwen2"}) {
    format = lm::TextFormat::read(reference(family));
    const lm::Corpus corpus = read(reference("text/chats.jsonl"));
    const nlohmann::json expected = read_json(reference(family) / "expected.json");
    EXPECT_EQ(ids_of(corpus.ids), expected.at("chat_ids").get<lm::Ids>()) << family;
    EXPECT_EQ(ids_of(corpus.labels), expected.at("chat_labels").get<lm::Ids>()) << family;
  }
}

TEST_F(Corpora, TemplateOfAnotherFormatIsNotTakenForAKnownOne) {
  std::filesystem::copy(reference("qwen2"), folder.path());
  write_file(folder / "chat_template.jinja", "[INST] {{ messages[0].content }} [/INST]");
  EXPECT_FALSE(lm::TextFormat::read(folder.path()).chat);
  write_file(folder / "chat_template.jinja", "<|im_start|>assistant\n<think></think><|im_end|>");
  EXPECT_FALSE(lm::TextFormat::read(folder.path()).chat);
  write_file(folder / "chat_template.jinja", "");
  EXPECT_ERROR(lm::TextFormat::read(folder.path()), InputError, "chat_template.jinja is empty");
}

TEST(ChatTemplates, ChatmlThatWouldBeWrittenOtherwiseIsNotRecognized) {
  const auto recognizes = [](const std::string& part) {
    return lm::ChatTemplate::recognize(part + "{{ '<|im_start|>' + m.role + '<|im_end|>' }}", "")
        .has_value();
  };
  EXPECT_TRUE(recognizes(""));
  EXPECT_TRUE(recognizes("{{ '<|im_start|>system\n' + messages[0]['content'] }}"));
  EXPECT_TRUE(recognizes("{{ '<|im_start|>system\n' }}{{ '<|im_start|>system\nHi.<|im_end|>' }}"));
  for (const char* part :
       {"{{ m.content|trim }}", "{{ m.content.strip() }}", "{{ eos_token }}",
        "{{ '<|im_start|>system\n' + 'Be content.' }}",
        "{% set messages = [{'role': 'system', 'content': 'Hi.'}] + messages %}"}) {
    EXPECT_FALSE(recognizes(part)) << part;
  }
}

TEST_F(Corpora, PromptBesideTextIsRefused) {
  EXPECT_ERROR(with("a.jsonl", R"({"prompt": "a", "text": "b"})"), InputError,
               "both prompt and text");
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

TEST_F(Corpora, TuningOnConversationsSaysIfNoTemplateWillBeSaved) {
  std::filesystem::copy(reference("qwen2"), folder / "base");
  const auto warns = [&](const std::string& data) {
    const Outcome outcome = run_troupe(
        words("train --stages 1 --steps 1 --batch 1 --overwrite",
              {"--model", folder / "base", "--data", reference(data), "--out", folder / "out"}));
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return outcome.err.find("has no chat template") != std::string::npos;
  };
  EXPECT_FALSE(warns("text/chats.jsonl"));
  patch_json(folder / "base/tokenizer_config.json", {{"chat_template", nullptr}});
  EXPECT_TRUE(warns("text/chats.jsonl"));
  EXPECT_FALSE(warns("text/sample.txt"));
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
