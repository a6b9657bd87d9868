// The project's layers depend only downward, and the rooms within a layer only one way.

#include <deque>
#include <map>
#include <set>
#include <sstream>

#include <fmt/format.h>
#include <gmock/gmock.h>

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
        banned.insert(banned.end(), {"caf/", "troupe/actors/caf", "hwy/"});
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

/// The folders under a library's private root, at any depth, and the includes between them.
class FloorPlan {
 public:
  static constexpr int most_files = 18;

  explicit FloorPlan(std::filesystem::path root) : root_(std::move(root)) {
    for (const auto& entry : std::filesystem::recursive_directory_iterator(root_)) {
      if (!entry.is_regular_file()) continue;
      const std::filesystem::path file = entry.path().lexically_relative(root_);
      if (file.has_parent_path()) {
        ++files_[file.parent_path()];
        add_arrows(file);
      } else if (file != "main.cpp" && file != "CMakeLists.txt") {
        strays_.insert(file);
      }
    }
  }

  size_t rooms() const { return files_.size(); }

  std::vector<std::string> faults() const {
    std::vector<std::string> all;
    all.reserve(strays_.size());
    for (const std::string& file : strays_) all.push_back(file + " is in no room");
    for (const auto& [room, files] : files_) {
      if (files > most_files) {
        all.push_back(fmt::format("{} has {} files; split it", room, files));
      }
      if (const std::string includes = shortest_cycle(room); !includes.empty()) {
        all.push_back(fmt::format("{} depends on itself:\n{}", room, includes));
      }
    }
    return all;
  }

 private:
  /// As the compiler does, it looks beside the file first. A public header is in neither place.
  void add_arrows(const std::filesystem::path& file) {
    const std::string start = "#include \"";
    const std::filesystem::path room = file.parent_path();
    std::istringstream text(read_file(root_ / file));
    for (std::string line; std::getline(text, line);) {
      if (!line.starts_with(start)) continue;
      std::filesystem::path header =
          line.substr(start.size(), line.find('"', start.size()) - start.size());
      if (exists(root_ / room / header)) header = (room / header).lexically_normal();
      if (!exists(root_ / header) || header.parent_path() == room) continue;
      arrows_[room][header.parent_path()] += file.string() + ": " + line + '\n';
    }
  }

  /// The includes along the shortest way from `start` back to it. Empty if there is no way.
  std::string shortest_cycle(const std::string& start) const {
    std::set<std::string> seen;
    for (std::deque<std::pair<std::string, std::string>> ways{{start, ""}}; !ways.empty();
         ways.pop_front()) {
      const auto& [room, so_far] = ways.front();
      if (!arrows_.contains(room)) continue;
      for (const auto& [next, includes] : arrows_.at(room)) {
        if (next == start) return so_far + includes;
        if (seen.insert(next).second) ways.emplace_back(next, so_far + includes);
      }
    }
    return "";
  }

  std::filesystem::path root_;
  std::set<std::string> strays_;
  std::map<std::string, int> files_;
  std::map<std::string, std::map<std::string, std::string>> arrows_;  // From, to, their includes.
};

TEST(Rooms, HoldEverySourceStaySmallAndDependOneWay) {
  for (const char* root : {"tensor/src", "actors/src", "pipeline/src", "apps/lm/src", "apps/cli"}) {
    const FloorPlan plan(source_dir() / root);
    EXPECT_GT(plan.rooms(), 1) << root;
    for (const std::string& fault : plan.faults()) ADD_FAILURE() << "in " << root << ", " << fault;
  }
}

TEST(Rooms, CyclesStraysAndCrowdsAreFound) {
  const TempDir root;
  write_file(root / "main.cpp", R"(#include "a/a.hpp")");
  write_file(root / "a/a.hpp", R"(#include "inner/i.hpp")");
  write_file(root / "a/inner/i.hpp", R"(#include "b/b.hpp"  // "why")");
  write_file(root / "b/b.hpp", R"(#include "troupe/a/a.hpp")");
  for (int i = 0; i < FloorPlan::most_files; ++i) {
    write_file(root / "c" / std::to_string(i), R"(#include "a/a.hpp")");
  }
  EXPECT_THAT(FloorPlan(root.path()).faults(), testing::IsEmpty());

  write_file(root / "stray.cpp", "");
  write_file(root / "b/b.cpp", R"(#include "a/a.hpp")");
  write_file(root / "c/more.cpp", "");
  EXPECT_THAT(
      FloorPlan(root.path()).faults(),
      testing::ElementsAre("stray.cpp is in no room", R"(a depends on itself:
a/a.hpp: #include "inner/i.hpp"
a/inner/i.hpp: #include "b/b.hpp"  // "why"
b/b.cpp: #include "a/a.hpp"
)",
                           testing::StartsWith("a/inner depends on itself"),
                           testing::StartsWith("b depends on itself"), "c has 19 files; split it"));
}

}  // namespace
}  // namespace troupe::test
