#include <gtest/gtest.h>

#include "support/files.hpp"
#include "targets.hpp"

namespace troupe::test {
namespace {

TEST(FuzzCorpus, GoodInputsAreReadAndTheRestRefusedCleanly) {
  for (const auto& [name, target] : fuzz::targets()) {
    int inputs = 0;
    const auto folder = source_dir() / "tests/fuzz/corpus" / name;
    for (const std::filesystem::path& path : std::filesystem::directory_iterator(folder)) {
      SCOPED_TRACE(path);
      const std::string bytes = read_file(path);
      EXPECT_EQ(target(bytes), path.filename().string().starts_with("good"));
      EXPECT_NO_THROW(target(bytes.substr(0, bytes.size() / 2)));
      ++inputs;
    }
    EXPECT_GT(inputs, 1) << name;
  }
}

}  // namespace
}  // namespace troupe::test
