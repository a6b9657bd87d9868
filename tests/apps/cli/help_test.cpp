#include <sstream>

#include <gmock/gmock.h>

#include "cli.hpp"

namespace troupe::test {
namespace {

TEST(Help, EveryCommandHasAnExampleWhoseFlagsItLists) {
  const std::string overview = run_troupe({"--help"}).out;
  std::istringstream lines(overview.substr(overview.find("Subcommands:\n") + 13));
  int commands = 0;
  for (std::string line; std::getline(lines, line) && !line.empty(); ++commands) {
    const std::string command = words(line).front();
    const std::string help = run_troupe({command, "--help"}).out;
    const size_t examples = help.find("Examples:\n  troupe " + command + " ");
    ASSERT_NE(examples, std::string::npos) << help;
    for (const std::string& word : words(help.substr(examples))) {
      if (!word.starts_with("--")) continue;
      EXPECT_THAT(help.substr(0, examples), testing::HasSubstr("  " + word + " "));
    }
  }
  EXPECT_GE(commands, 9);
  EXPECT_THAT(run_troupe({"--version"}).out, testing::MatchesRegex("troupe [0-9.]+\n"));
}

TEST(Help, AsAWordIsTheFlag) {
  for (const auto& [word, flag] : {std::pair{"help", "--help"},
                                   {"help help", "--help"},
                                   {"help train", "train --help"},
                                   {"help bench rpc", "bench --help"}}) {
    const Outcome outcome = run_troupe(words(word));
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_EQ(outcome.out, run_troupe(words(flag)).out) << word;
  }
  expect_one_line({"help", "trian"}, 2, "'trian' is no command; did you mean train?");
}

TEST(Help, MissingArgumentIsNamedWithAnExample) {
  expect_one_line({"bench"}, 2, "for example: troupe bench rpc");
  expect_one_line({"keygen"}, 2, "keygen needs DIR (A new folder");
}

}  // namespace
}  // namespace troupe::test
