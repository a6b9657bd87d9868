#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace troupe::test {

/// A new, empty folder that is removed with all it holds when the scope ends.
class TempDir {
 public:
  TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir();

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(std::string_view name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

/// Creates or replaces the file, and any folders above it that are missing. Both throw on failure.
void write_file(const std::filesystem::path& path, std::string_view contents);
std::string read_file(const std::filesystem::path& path);

/// The root of the repository, or of the copy of its files that TROUPE_TEST_FILES names.
std::filesystem::path source_dir();

}  // namespace troupe::test
