// The project's layers depend only downward.

#include <map>
#include <sstream>

#include <gtest/gtest.h>

#include "support/files.hpp"

namespace troupe::test {
namespace {

TEST(Layers, IncludeOnlyWhatTheyMayKnow) {
  const std::map<std::string, std::vector<std::string>> forbidden{
      {"tensor", {"caf/", "troupe/actors/", "troupe/pipeline/", "troupe/lm/"}},
      {"actors", {"troupe/pipeline/", "troupe/lm/"}},
      {"pipeline", {"troupe/lm/"}},
      {"gpu", {"caf/", "troupe/actors/", "troupe/pipeline/", "troupe/lm/"}},
      {"apps", {"caf/"}},
  };
  int includes = 0;
  for (const auto& [layer, unknown] : forbidden) {
    for (const auto& entry : std::filesystem::recursive_directory_iterator(source_dir() / layer)) {
      if (!entry.is_regular_file()) continue;
      const std::string path = entry.path().lexically_relative(source_dir());
      std::vector<std::string> banned = unknown;
      if (layer != "gpu") banned.insert(banned.end(), {"cuda", "cublas", "cudnn", "cufft", "nccl"});
      banned.emplace_back("../");  // The only way to another target's private headers.
      if (path.find("/include/") != std::string::npos &&
          path.find("/actors/caf") == std::string::npos) {
        banned.insert(banned.end(), {"caf/", "troupe/actors/caf", "oneapi/", "hwy/"});
      }
      std::istringstream text(read_file(entry.path()));
      for (std::string line; std::getline(text, line);) {
        if (!line.starts_with("#include ")) continue;
        ++includes;
        for (const std::string& name : banned)
          EXPECT_FALSE(line.substr(10).starts_with(name)) << path << ": " << line;
      }
    }
  }
  EXPECT_GT(includes, 100);
}

}  // namespace
}  // namespace troupe::test
