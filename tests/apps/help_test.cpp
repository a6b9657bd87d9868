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

}  // namespace
}  // namespace troupe::test
