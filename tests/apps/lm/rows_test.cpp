// Users' files as rows of JSON, and data sets' folders as splits.

#include "rows/rows.hpp"

#include <cstdlib>
#include <ranges>

#include <archive.h>
#include <archive_entry.h>
#include <fmt/ranges.h>
#include <gmock/gmock.h>

#include "rows/dataset_folder.hpp"
#include "rows/readers.hpp"
#include "support/expect.hpp"
#include "support/files.hpp"
#include "text/unicode.hpp"

namespace troupe::test {
namespace {

using namespace std::string_view_literals;
using testing::HasSubstr;

bool is_known_column(std::string_view name) {
  constexpr std::array known{"text", "prompt", "completion", "messages"};
  return std::ranges::count(known, lm::folded(name)) != 0;
}

/// The file's rows as JSON Lines, or its format if that has no rows. An `InputError`'s message
/// follows the rows that came before it.
std::string rows_at(const std::filesystem::path& path) {
  std::string rows;
  try {
    const lm::FileFormat format = lm::format_of(path, is_known_column);
    if (format == lm::FileFormat::text || format == lm::FileFormat::ids) {
      return std::string(to_string(format));
    }
    lm::read_rows(path, format, is_known_column,
                  [&](const lm::Row& row, const std::string&) { rows += row.dump() + '\n'; });
  } catch (const InputError& error) {
    rows += error.what();
  }
  return rows;
}

std::string rows_of_file(std::string_view name, std::string_view contents) {
  const TempDir folder;
  write_file(folder / name, contents);
  return rows_at(folder / name);
}

struct FileCase {
  std::string name, contents, expected;
};

void expect_rows(std::initializer_list<FileCase> cases) {
  for (const auto& [name, contents, rows] : cases) {
    EXPECT_EQ(rows_of_file(name, contents), rows) << name << ": " << contents.substr(0, 200);
  }
}

void expect_refusals(std::initializer_list<FileCase> cases) {
  for (const auto& [name, contents, cause] : cases) {
    EXPECT_THAT(rows_of_file(name, contents), testing::AllOf(HasSubstr(name), HasSubstr(cause)));
  }
}

std::string repeated(std::string_view text, size_t times) {
  std::string result;
  for (size_t i = 0; i < times; ++i) result += text;
  return result;
}

std::string compressed_with(const char* filter, std::string_view text) {
  std::string bytes(text.size() + 4096, '\0');
  size_t used = 0;
  archive* writer = archive_write_new();
  EXPECT_EQ(archive_write_add_filter_by_name(writer, filter), ARCHIVE_OK);
  archive_write_set_format_raw(writer);
  archive_write_open_memory(writer, bytes.data(), bytes.size(), &used);
  archive_entry* entry = archive_entry_new();
  archive_entry_set_filetype(entry, AE_IFREG);
  archive_write_header(writer, entry);
  archive_write_data(writer, text.data(), text.size());
  archive_entry_free(entry);
  archive_write_free(writer);
  return bytes.substr(0, used);
}

template <class Unit>
std::string raw_code_units(const Unit* text) {
  return {reinterpret_cast<const char*>(text), std::char_traits<Unit>::length(text) * sizeof(Unit)};
}

constexpr std::array compression_filters{"gzip", "zstd", "xz", "bzip2"};

// The same two rows in each format.
const std::string row_one = R"({"prompt":"Where?","completion":"A café."})";
const std::string row_two = R"({"prompt":"When?","completion":"Six, \"sharp\""})";
const std::string both_rows = row_one + '\n' + row_two + '\n';
const std::string rows_as_array = '[' + row_one + ',' + row_two + ']';

std::string rows_as_table(std::string_view separator = ",") {
  return fmt::format("prompt{0}completion\nWhere?{0}A café.\nWhen?{0}\"Six, \"\"sharp\"\"\"\n",
                     separator);
}

TEST(JsonRows, AreTheSameHoweverTheFileIsLaidOut) {
  const std::vector<std::string> layouts{
      both_rows,
      row_one + row_two,
      "\n \n" + row_one + " \r\n\r\n" + row_two,
      "\uFEFF" + row_one + "\n\uFEFF" + row_two,
      "```jsonl\n" + both_rows + "```\n",
      "// By hand.\n" + row_one + "\n# " + row_one + '\n' + row_two + " // The last.",
      rows_as_array,
      "```json\n" + rows_as_array + "\n```",
      lm::Row::parse(rows_as_array).dump(2, ' ', true),
      lm::Row::parse(row_one).dump(2) + '\n' + lm::Row::parse(row_two).dump(2),
  };
  for (const std::string& contents : layouts) {
    for (const char* name : {"a.jsonl", "a.JSON", "a.ndjson", "a.txt", "a.csv", "a"}) {
      expect_rows({{name, contents, both_rows}});
    }
  }
  const std::string brackets = R"({"text":"}{ ] \" # \\"})";
  expect_rows({{"a.json", '[' + brackets + ']', brackets + '\n'},
               {"a.json", "```json " + row_one + "```", row_one + '\n'},
               {"a.json", "[]", ""},
               {"a.jsonl", "", ""}});
}

TEST(JsonRows, FaultsAreNamedWithTheirPlace) {
  expect_refusals({
      {"a.jsonl", row_one + "\n{\"text\": \"open\n" + row_two, "line 2: it is not valid JSON"},
      {"a.jsonl", "{\"text\": \"a\"\n" + row_two, "line 1: it is not valid JSON"},
      {"a.jsonl", R"({"text": "a",})", "column 14: a comma comes before the closing bracket"},
      {"a.jsonl", "{'text': 'a'}", "plain double quotes"},
      {"a.jsonl", "{“text”: “a”}", "plain double quotes"},
      {"a.jsonl", R"({"text": None})", "true, false and null"},
      {"a.jsonl", R"({"text": "a", "text": "b"})", R"(the key "text" twice)"},
      {"a.jsonl", both_rows + "7", "line 3: it is not a JSON object"},
      {"a.jsonl", row_one + ",\n" + row_two, "no brackets or commas around it"},
      {"a.json", "[{\n\"text\": \"a\" // Why.\n}]", "line 2, column 13: a comment is inside"},
      {"a.json", '[' + row_one, "truncated"},
      {"a.json", '[' + row_one + row_two + ']', "a comma or ] must follow record 1"},
      {"a.json", '[' + row_one + ",]", "a comma follows the last record"},
      {"a.json", R"(["a", "b"])", "record 1 is not a JSON object"},
      {"a.json", rows_as_array + rows_as_array, "more follows the array"},
      {"a.json", "{\"data\":" + rows_as_array + '}', R"(wrapped in the key "data")"},
  });
}

TEST(CsvRows, AreTheSameHoweverTheTableIsSaved) {
  const std::string table = rows_as_table();
  const std::vector<std::string> layouts{
      table,
      rows_as_table(";"),
      rows_as_table("\t"),
      rows_as_table("|"),
      rows_as_table(", "),
      rows_as_table("  |  "),
      "sep=:\n" + rows_as_table(":"),
      "\uFEFF" + table.substr(0, table.size() - 1),
      "Questions, by Ann\n\n" + table,
      "Text\n;\n" + rows_as_table(";") + ";\n \n",
      "```csv\n" + table + "```\n",
      table + "\uFEFFPrompt,Completion\n",
  };
  for (const std::string& contents : layouts) {
    for (const char* name : {"a.csv", "a.TSV", "a.txt"}) expect_rows({{name, contents, both_rows}});
  }
}

TEST(CsvRows, KeepEachCellAsItIsWritten) {
  const auto row = [](const char* json) { return json + std::string("\n"); };
  expect_rows({
      {"a.csv", " Prompt ,COMPLETION\n007, b \n", row(R"({"Prompt":"007","COMPLETION":" b "})")},
      {"a.csv", "prompt, completion\na , \" b\"\n", row(R"({"prompt":"a","completion":" b"})")},
      {"a.csv", "text,id\r\n\"a\r\n\r\nb\",1\r\n", row(R"({"text":"a\n\nb","id":"1"})")},
      {"a.tsv", "text\tid\n5\" nail\t\n", row(R"({"text":"5\" nail","id":""})")},
      {"a.csv", "text\na, b; c\n", row(R"({"text":"a, b; c"})")},
      {"a.csv", "| text | id |\n|---|--:|\n| a | 1 |\n", row(R"({"text":"a","id":"1"})")},
      {"a.csv", ",text,\n0,a,\n", row(R"({"text":"a"})")},
  });
}

TEST(CsvRows, WithNoKnownCellFilledInAreSkipped) {
  expect_rows({{"a.csv", "id,text,cost\n,,$\n1,a,2\n2, ,\nTotal,,2\n",
                "{\"id\":\"1\",\"text\":\"a\",\"cost\":\"2\"}\n"},
               {"a.csv", "prompt,completion\n", ""},
               {"a.csv", "", ""}});
}

TEST(CsvRows, FaultsAreNamedWithTheirLine) {
  const std::string table = rows_as_table();
  expect_refusals({
      {"a.csv", "Title\nq;a\n1;2\n3;4\n", R"(line 2: the columns are "q", "a", and none)"},
      {"a.csv", "\n,\n", "no header"},
      {"a.csv", "text,Text\na,b\n", R"("Text" twice)"},
      {"a.csv", "text,id\n" + table, "line 1: the header could be this row"},
      {"a.csv", table + "a,b,c\n", "line 4: it has 3 cells"},
      {"a.csv", table + "Page 1\n", "line 4: it has 1 cell"},
      {"a.csv", table + "a,\"b\nc,d\n", "line 4: a quote opens a cell and none closes it"},
      {"a.csv", table + "a,\"b\" c\n", "line 4: text follows a cell's closing quote"},
      {"a.csv", table + "a, \"b\"\n", "line 4: a cell has a space before its opening quote"},
      {"a.csv", table + "completion,prompt\n", "in another order"},
  });
}

TEST(FileFormats, ProseIsNotTakenForRows) {
  for (const char* prose : {"", "[Chorus]\nLa, la\n", "{braces} open it\n", "PAR1 is a gene.\n",
                            "Text, as they say, is cheap.\nSo, too, is talk.\nYes, it, is.\n",
                            "| prompt | completion |\n| --- | --- |\n| a | b |\n",
                            "# Settings\n```json\n{\"text\": 1}\n```\n"}) {
    expect_rows({{"a.txt", prose, "text"}});
  }
  expect_rows({{"a.bin", both_rows, "token ids"}});
}

TEST(FileFormats, ThoseThatCannotBeReadAreRefusedByName) {
  expect_refusals({
      {"a.xlsx", "PK\3\4", "save its sheet as CSV"},
      {"a.csv", "PK\3\4", "ZIP"},
      {"a.arrow", "", "Arrow"},
      {"a.txt", "%PDF-1.7", "PDF"},
      {"a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
      {"a.parquet", "<html>", "does not start with PAR1"},
      {"a.bin.gz", compressed_with("gzip", "ids"), "unpack it first"},
      {"a.tar.gz", compressed_with("gzip", std::string(257, 'a') + "ustar" + '\0'), "tar archive"},
  });
}

TEST(FileEncodings, AreUtf8OrWhatAByteOrderMarkSays) {
  const std::string row = "{\"text\":\"é🌊\"}\n";
  expect_rows({{"a.csv", raw_code_units(u"\uFEFFtext\r\né🌊\r\n"), row},
               {"a.csv", raw_code_units(U"\uFEFFtext\ré🌊"), row}});
  expect_refusals({{"a.csv", "text\ncaf\xE9\n", "line 2: the byte 0xe9 is not valid UTF-8"},
                   {"a.csv", "text\ncaf\xC3", "line 2: the byte 0xc3"},
                   {"a.csv", raw_code_units(u"text\na\n"), "UTF-16 without a byte-order mark"}});
}

TEST(CompressedFiles, AreReadByTheirContentsAndMayBeJoined) {
  for (const char* filter : compression_filters) {
    SCOPED_TRACE(filter);
    const std::string lines = compressed_with(filter, both_rows);
    expect_rows({{"a.jsonl.gz", lines, both_rows},
                 {"a.txt", lines + lines, both_rows + both_rows},
                 {"a.csv.zst", compressed_with(filter, "text\na\n"), "{\"text\":\"a\"}\n"}});
  }
}

TEST(CompressedFiles, AreRefusedIfTruncatedOrDamaged) {
  // From the zstd program, since libarchive writes no checksum by which damage could be seen.
  const std::string checked_zstd(
      "\x28\xB5\x2F\xFD\x04\x58\x49\x00\x00text\nxyz\n\xD6\x7E\xE7\xA3"sv);
  expect_rows({{"a.csv", checked_zstd, "{\"text\":\"xyz\"}\n"}});
  for (const char* filter : compression_filters) {
    const std::string whole =
        filter == "zstd"sv ? checked_zstd : compressed_with(filter, both_rows);
    std::string damaged = whole;
    damaged[damaged.size() / 2] ^= 1;
    const std::string cause = fmt::format("{}, but is truncated or damaged", filter);
    expect_refusals({{"cut.jsonl", whole.substr(0, whole.size() - 5), cause},
                     {"damaged.jsonl", damaged, cause}});
  }
}

TEST(Rows, AreWholeWhereverAPieceOfTheFileEnds) {
  constexpr size_t piece = 1 << 16;
  const std::string lines = "```\r\n" + both_rows;
  const std::string table = rows_as_table();
  for (size_t cut = 0; cut < 64; ++cut) {
    expect_rows({{"a.jsonl", std::string(piece - cut, ' ') + lines, both_rows},
                 {"a.csv", std::string(piece - cut, ' ') + '\n' + table, both_rows}});
  }
}

TEST(Rows, ArriveBeforeTheFileIsReadThrough) {
  const std::string text(1000, 'a');
  const std::string row = R"({"text":")" + text + "\"}";
  for (const auto& [name, start] : {std::pair("a.jsonl", repeated(row + '\n', 400)),
                                    std::pair("a.json", '[' + repeated(row + ',', 400)),
                                    std::pair("a.csv", "text\n" + repeated(text + '\n', 400))}) {
    const std::string contents = start + '\xFF';
    for (const std::string& stored :
         {contents, compressed_with("gzip", contents), compressed_with("zstd", contents)}) {
      const std::string rows = rows_of_file(name, stored);
      EXPECT_TRUE(rows.starts_with(row) && rows.ends_with("save the file as UTF-8")) << name;
    }
  }
}

TEST(Rows, AreRefusedOverTheStatedLimits) {
  const auto nested = [](size_t lists) {
    return R"({"a":)" + std::string(lists, '[') + std::string(lists, ']') + "}\n";
  };
  std::string keys;
  for (size_t i = 1; i < lm::max_row_keys; ++i) keys += fmt::format(R"("{}":0,)", i);
  const std::string widest = '{' + keys + "\"a\":0}\n";
  const std::string endless(lm::max_record_bytes, 'a');
  expect_rows({{"a.jsonl", nested(31), nested(31)}, {"a.jsonl", widest, widest}});
  expect_refusals({
      {"a.jsonl", nested(32), "nests more than 32 deep"},
      {"a.jsonl", '{' + keys + R"("a":0,"b":0})", "over 1024 keys"},
      {"a.csv", "text" + repeated(",a", 1024), "over 1024 columns"},
      {"a.json", R"([{"text":")" + endless, "record 1: it is over 16777216 bytes"},
      {"a.csv", "text\n\"" + endless, "line 2: it is over 16777216 bytes"},
  });
}

TEST(Rows, ErrorOfTheirTakerGetsTheirPlace) {
  const TempDir folder;
  const auto refuse_second = [](const lm::Row& row, const std::string&) {
    if (row.at("prompt") == "When?") throw InputError("no");
  };
  for (const auto& [name, contents, message] :
       {FileCase{"a.jsonl", '\n' + both_rows, "a.jsonl, line 3: no"},
        FileCase{"a.json", rows_as_array, "a.json, record 2: no"},
        FileCase{"a.csv", "Title\n" + rows_as_table(), "a.csv, line 4: no"}}) {
    const std::filesystem::path path = folder / name;
    write_file(path, contents);
    const lm::FileFormat format = lm::format_of(path, is_known_column);
    EXPECT_ERROR(lm::read_rows(path, format, is_known_column, refuse_second), InputError, message);
  }
}

class ParquetRows : public testing::Test {
 protected:
  void SetUp() override {
    if (run_sql("")) return;
    constexpr const char* need =
        "Parquet needs duckdb, which ./run installs if it finds micromamba";
    ASSERT_EQ(std::getenv("CI"), nullptr) << need;
    GTEST_SKIP() << need;
  }

  /// The bytes of a Parquet file with the rows of `query`.
  std::string parquet_of(std::string_view query, std::string_view options = "") const {
    const std::filesystem::path made = folder_ / "made";
    EXPECT_TRUE(run_sql(
        fmt::format("COPY ({}) TO '{}' (FORMAT parquet{});", query, made.string(), options)));
    return read_file(made);
  }

  static constexpr std::string_view both_rows_query =
      R"(FROM (VALUES ('Where?', 'A café.'), ('When?', 'Six, "sharp"')) t(prompt, completion))";

 private:
  bool run_sql(std::string_view sql) const {
    write_file(folder_ / "sql", sql);
    const std::string command =
        fmt::format("'{}' -init /dev/null -bail < '{}'", lm::duckdb_program().string(),
                    (folder_ / "sql").string());
    return std::system(command.c_str()) == 0;
  }

  TempDir folder_;
};

TEST_F(ParquetRows, AreThoseOfJsonWhateverTheFilesNameAndCodec) {
  expect_rows({
      {"a.parquet", parquet_of(both_rows_query), both_rows},
      {"x=1/it's [a]*.txt", parquet_of(both_rows_query, ", COMPRESSION zstd"), both_rows},
      {"a.parquet", parquet_of("SELECT 'a' AS text WHERE false"), ""},
  });
}

TEST_F(ParquetRows, KeepTheirNestingAndLoseTheirNulls) {
  expect_rows({{"a.parquet",
                parquet_of("SELECT [{role: 'user', name: NULL::TEXT}] AS messages, 'NaN' AS text, "
                           "NULL::TEXT AS prompt, ['NaN'::DOUBLE, '-inf', 0.5] AS scores"),
                R"({"messages":[{"role":"user"}],"text":"NaN","scores":[null,null,0.5]})"
                "\n"}});
}

TEST_F(ParquetRows, FaultsAreNamed) {
  const std::string whole = parquet_of(both_rows_query);
  expect_refusals({
      {"a.parquet", whole.substr(0, whole.size() - 9), "check that the file is whole"},
      {"a.parquet", parquet_of("SELECT 'a'::BLOB AS text"), R"("text" holds bytes)"},
      {"a.parquet", parquet_of("SELECT repeat('a', 17000000) AS text"), "row 1: it is over"},
      {"a.parquet.gz", compressed_with("gzip", whole), "not from inside another format"},
  });
}

TEST(ParquetFile, WithoutDuckDbSaysHowToGetIt) {
  const TempDir folder;
  write_file(folder / "a.parquet", "PAR1");
  EXPECT_ERROR(lm::read_parquet_rows(folder / "a.parquet", folder / "duckdb", is_known_column, {}),
               InputError, "micromamba install");
}

/// "TRAIN|VALIDATION|TEST|IGNORED" for a folder of these files, or the error's message.
std::string splits_of(std::string_view names) try {
  const TempDir folder;
  for (const auto name : std::views::split(names, ' ')) {
    if (!name.empty()) write_file(folder / std::string_view(name.begin(), name.end()), "");
  }
  lm::DatasetFiles files = lm::list_dataset(folder.path());
  std::vector<std::string> lists;
  for (const auto& paths : {files.train, files.validation, files.test, files.ignored}) {
    std::vector<std::string> list(paths.begin(), paths.end());
    for (std::string& path : list) path.erase(0, folder.path().native().size() + 1);
    lists.push_back(fmt::to_string(fmt::join(list, " ")));
  }
  return fmt::to_string(fmt::join(lists, "|"));
} catch (const InputError& error) {
  return error.what();
}

TEST(DatasetFolder, NeverTrainsOnItsReadmeOrAHeldOutSplit) {
  for (const std::string splits : {
           "data/train-00000-of-00001.parquet||data/test-00000-of-00001.parquet|README.md",
           "train-00000-of-00002.csv train-00001-of-00002.csv|||",
           "TRAIN.CSV|dev.csv.gz|Test.csv|sample_submission.csv",
           "trainData.json|valset.json|qa(test).json|",
           "wiki.train.raw|wiki.valid.raw|wiki.test.raw|LICENSE",
           "train/a.txt train/driving-test.txt||test/a.txt|",
           "training_data/train.jsonl||training_data/test.jsonl|",
           "train.bin|val.bin||meta.pkl",
           "a.jsonl b.csv|||README.md dataset_info.json load.py",
           "a.jsonl notes.txt|||README.md",
           "corpus.txt|||LICENSE README.md",
           "driving-test.txt guide/README.md night-train.txt testing.md|||",
       }) {
    std::string names = splits;
    std::ranges::replace(names, '|', ' ');
    EXPECT_EQ(splits_of(names + " .git/config __MACOSX/a.csv ~$a.xlsx"), splits);
  }
}

TEST(DatasetFolder, IsRefusedIfItsTrainingFilesAreUnclear) {
  for (const auto& [names, cause] : std::initializer_list<std::pair<const char*, const char*>>{
           {".gitattributes", "has no files"},
           {"README.md dataset_info.json", "none of its data"},
           {"data.jsonl test.jsonl", "test.jsonl is named as a held-out split"},
           {"data.txt test.txt", "test.txt is named as a held-out split"},
           {"train.csv train.parquet", "a split in several formats"},
           {"main/train.csv socratic/train.csv", "a split in several configurations"},
           {"train_sft-00000-of-00001.csv train_gen-00000-of-00001.csv", "several configurations"},
           {"a.json a.jsonl.gz", "a file in several formats"},
           {"train/data.arrow", "Arrow"},
       }) {
    EXPECT_THAT(splits_of(names), HasSubstr(cause)) << names;
  }
}

}  // namespace
}  // namespace troupe::test
