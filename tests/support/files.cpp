#include "support/files.hpp"

namespace troupe::test {

std::filesystem::path source_dir() {
  const char* moved = std::getenv("TROUPE_TEST_FILES");
  return moved != nullptr ? moved : TROUPE_SOURCE_DIR;
}

}  // namespace troupe::test
