#include "troupe/actors/program.hpp"

#include <cstdlib>

#include <fcntl.h>
#include <fmt/ranges.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include "support/files.hpp"
#include "troupe/actors/terminal.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe::test {
namespace {

/// A program with the command `fit`, run in this process.
class Flags : public testing::Test {
 protected:
  int run(std::vector<std::string> words) {
    values = {};
    Program program("Fits");
    Command fit = program.command("fit", "Fit it");
    fit.option("--steps", values.steps, {1, 1e18}, "Steps");
    fit.option("--min-lr", values.min_lr, {}, "Rate");
    fit.option("--data", values.data, "Data");
    fit.option("--extra", values.extra, "More data");
    fit.flag("--overwrite", values.overwrite, "Replace");
    fit.cluster_options(values.cluster);
    fit.example("--steps 5");
    fit.action([&] {
      values.settings = fit.settings();
      values.fewer_settings = fit.settings({"--overwrite", "--data"});
    });

    words.insert(words.begin(), "program");
    std::vector<const char*> argv(words.size());
    std::ranges::transform(words, argv.begin(), [](const auto& word) { return word.c_str(); });
    testing::internal::CaptureStdout();
    testing::internal::CaptureStderr();
    const int status = program.run(static_cast<int>(argv.size()), argv.data());
    out = testing::internal::GetCapturedStdout();
    err = testing::internal::GetCapturedStderr();
    return status;
  }

  void expect_refused(const std::vector<std::string>& words, const std::string& cause) {
    EXPECT_EQ(run(words), 2) << cause;
    EXPECT_THAT(err, testing::HasSubstr(cause));
    EXPECT_EQ(std::ranges::count(err, '\n'), 1) << err;
  }

  std::string config(std::string_view text, std::string_view name = "run.toml") const {
    write_file(folder / name, text);
    return "--config=" + (folder / name).string();
  }

  struct Values {
    int64_t steps = 7;
    double min_lr = 0;
    std::filesystem::path data;
    std::vector<std::filesystem::path> extra;
    bool overwrite = false;
    ClusterOptions cluster;
    std::string settings, fewer_settings;
  };
  Values values;
  std::string out, err;
  TempDir folder;
};

TEST_F(Flags, HelpHasExamplesAndVersionHasANumber) {
  ASSERT_EQ(run({"fit", "--help"}), 0);
  EXPECT_THAT(out, testing::AllOf(testing::HasSubstr(" fit --steps 5\n"),
                                  testing::HasSubstr("--config"), testing::HasSubstr("--min-lr")));
  ASSERT_EQ(run({"--help"}), 0);
  EXPECT_THAT(out, testing::AllOf(testing::HasSubstr(" fit --steps 5\n"),
                                  testing::HasSubstr(" keygen keys\n")));
  for (const auto& words : {std::vector<std::string>{"--version"}, {"keygen", "--version"}}) {
    EXPECT_EQ(run(words), 0) << err;
    EXPECT_THAT(out, testing::MatchesRegex(".*Troupe [0-9]+\\.[0-9]+\\.[0-9]+\n"));
  }
}

TEST_F(Flags, SlipGetsASuggestionAndNonsenseGetsNone) {
  expect_refused({"fit", "--stpes", "1"}, "fit has no flag --stpes; did you mean --steps?");
  expect_refused({"fit", "--min_lr=1"}, "no flag --min_lr; did you mean --min-lr?");
  expect_refused({"fit", "-steps", "1"}, "did you mean --steps?");
  expect_refused({"fit", "steps", "1"}, "did you mean --steps?");
  expect_refused({"fit", "--over"}, "did you mean --overwrite?");
  expect_refused({"fit", "--data-path", "x"}, "did you mean --data?");
  expect_refused({"fit", "--confg", "x"}, "did you mean --config?");
  expect_refused({"fit", "--listen", "x"}, "it is for node");
  expect_refused({"--overwrite", "fit"}, "must come after the command's name");
  expect_refused({"fit", "--zebra"}, "--help lists the flags");
  expect_refused({"fit", "--data", "my", "book"}, "does not expect 'book'");
  expect_refused({"fit", "--steps"}, "--steps");
  expect_refused({"keygne"}, "did you mean keygen?");
  expect_refused({"zebra\n\x1b"}, R"('zebra\x0a\x1b' is not one of the commands node, )");
}

TEST_F(Flags, RepeatedPathsAllCountAndReplaceThoseOfAFile) {
  using testing::ElementsAre;
  ASSERT_EQ(run({"fit", "--extra", "a,b", "--steps=2", "--extra=c"}), 0) << err;
  EXPECT_THAT(values.extra, ElementsAre("a,b", "c"));
  const std::string saved = config(values.settings);
  ASSERT_EQ(run({"fit", saved}), 0) << err;
  EXPECT_THAT(values.extra, ElementsAre("a,b", "c"));
  ASSERT_EQ(run({"fit", "--extra", "d", saved}), 0) << err;
  EXPECT_THAT(values.extra, ElementsAre("d"));
  expect_refused({"fit", config("extra = []")}, "the list is empty");
  expect_refused({"fit", "--extra", "my", "book"}, "does not expect 'book'");
}

TEST_F(Flags, CommandLineWinsOverTheFilesAndALaterFileOverAnEarlier) {
  const std::string file = config(
      "\xEF\xBB\xBF# Saved on Windows\r\nsteps = 1_000\r\nmin-lr = 1\r\ndata = 'C:\\a#b'\r\n"
      "overwrite = true\r\nstages = 2\r\npatience = 0.5\r\n");
  ASSERT_EQ(run({"fit", file}), 0) << err;
  EXPECT_EQ(values.steps, 1000);
  EXPECT_EQ(values.min_lr, 1);
  EXPECT_EQ(values.data, "C:\\a#b");
  EXPECT_TRUE(values.overwrite);
  EXPECT_EQ(values.cluster.stages, 2);
  EXPECT_EQ(values.cluster.node.patience.count(), 500);

  const std::string later = config("steps = 0\nmin-lr = 2e-4", "later.toml");
  ASSERT_EQ(run({"fit", "--steps=3", file, later, "--overwrite=false", "--nodes=a:1"}), 0) << err;
  EXPECT_EQ(values.steps, 3);
  EXPECT_EQ(values.min_lr, 2e-4);
  EXPECT_FALSE(values.overwrite);
  EXPECT_EQ(values.cluster.stages, 0) << "--nodes takes the place of the file's stages";
}

TEST_F(Flags, RepeatedListAddsUpAndReplacesTheFiles) {
  ASSERT_EQ(run({"fit", "--nodes=a:1", config("nodes = 'z:9'"), "--nodes", "b:2,c:3"}), 0) << err;
  EXPECT_EQ(values.cluster.nodes.size(), 3);
  EXPECT_EQ(values.settings, "nodes = \"a:1,b:2,c:3\"\n");
}

TEST_F(Flags, BadFileGivesOneLineThatSaysWhere) {
  const auto dotted = [](int depth) {
    return fmt::format("{}", fmt::join(std::vector<char>(depth, 'a'), "."));
  };
  for (const auto& [text, cause] : std::vector<std::pair<std::string, std::string>>{
           {"\nmin_lr = 1", "run.toml:2: fit has no setting 'min_lr'; did you mean min-lr?"},
           {"config = 'run.toml'", "no setting 'config'"},
           {"'' = 1", "no setting ''"},
           {"[fit]\nsteps = 1", "'fit' is a table"},
           {"steps = '5'", "run.toml:1: steps: it takes a number without quotes"},
           {"steps = 'many'", "run.toml:1: steps: 'many' is not a whole number"},
           {"steps = 2.5", "'2.5' is not a whole number"},
           {"steps = [1]", "a TOML array"},
           {"min-lr = nan", "'nan' is not a number"},
           {"overwrite = 1", "it takes true or false"},
           {"data = 2024-01-01", "it takes a string in quotes"},
           {R"(data = "a\u0000b")", "NUL"},
           {"data = { percent-encoded = 'a%4' }", "two hexadecimal digits"},
           {"steps = 1\nsteps = 2", "run.toml:2: this is not TOML"},
           {"data = book.txt", "this is not TOML"},
           {"data = 'caf\xE9'", "this is not TOML"},
           {std::string("\xFF\xFEs\0", 4), "UTF-16"},
           {std::string(2 << 20, '#'), "may have 1 MiB"},
           {"data = " + std::string(100'000, '['), "this is not TOML"},
           {dotted(4097) + " = 1", "'a' is a table"},
           {fmt::format("[{}]", dotted(4097)), "'a' is a table"},
           {dotted(50'000) + " = 1", "nest too deeply"},
       }) {
    expect_refused({"fit", config(text)}, cause);
  }
  expect_refused({"fit", "--config", folder / "absent"}, "No such file");
  expect_refused({"fit", "--config", folder.path()}, "a folder");
  expect_refused({"fit", "--config", "/dev/zero"}, "a device");
}

TEST_F(Flags, SettingsAreWhatWasGivenAsPlainToml) {
  ASSERT_EQ(run({"fit", "--overwrite", "--steps=009007199254740993", "--min-lr=.5",
                 config("data = 'é'\nsteps = 1")}),
            0);
  EXPECT_EQ(values.settings,
            "steps = 9007199254740993\nmin-lr = 0.5\ndata = \"é\"\noverwrite = true\n");
  EXPECT_EQ(values.fewer_settings, "steps = 9007199254740993\nmin-lr = 0.5\n");
}

TEST_F(Flags, SettingsAreReadBackWhateverAPathHolds) {
  std::string every_byte;
  for (int byte = 1; byte < 256; ++byte) every_byte += static_cast<char>(byte);
  for (const std::string& path :
       {every_byte, every_byte.substr(0, 127), std::string("\"\nsteps = 9 #"), std::string("%41"),
        std::string("\xED\xA0\x80%41"), std::string("[a,b]"), std::string("{}"),
        std::string("\xE2\x80\xA8 \xC2\x85 😀"), std::string("12")}) {
    ASSERT_EQ(run({"fit", "--data", path, "--min-lr", "0.30000000000000004"}), 0) << err;
    const std::string settings = values.settings;
    ASSERT_EQ(run({"fit", config(settings)}), 0) << err;
    EXPECT_EQ(values.data.string(), path);
    EXPECT_EQ(values.min_lr, 0.1 + 0.2);
    EXPECT_EQ(values.settings, settings);
  }
}

TEST(Sizes, HaveDecimalOrBinaryUnits) {
  EXPECT_EQ(parse_size("1.5GB"), 1'500'000'000);
  EXPECT_EQ(parse_size("23MiB"), 23 << 20);
  EXPECT_THROW(parse_size("23"), InputError);
}

TEST(Terminal, GetsNoEscapeCodesUnderNoColor) {
  const Descriptor terminal(::posix_openpt(O_RDWR | O_NOCTTY));
  if (!terminal) GTEST_SKIP() << "it needs a pseudo-terminal";
  const Descriptor before(::dup(STDERR_FILENO));
  const auto redraws = [&](int output, const char* term, const char* no_color) {
    ::setenv("TERM", term, 1);
    ::setenv("NO_COLOR", no_color, 1);
    ::dup2(output, STDERR_FILENO);
    const bool answer = can_redraw();
    ::dup2(before.get(), STDERR_FILENO);
    return answer;
  };
  EXPECT_TRUE(redraws(terminal.get(), "xterm", ""));
  EXPECT_FALSE(redraws(terminal.get(), "xterm", "1"));
  EXPECT_FALSE(redraws(terminal.get(), "dumb", ""));
  EXPECT_FALSE(redraws(Descriptor(::open("/dev/null", O_WRONLY)).get(), "xterm", ""));
}

}  // namespace
}  // namespace troupe::test
