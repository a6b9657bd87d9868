#pragma once

#include "troupe/testing/files.hpp"

namespace troupe::test {

/// The root of the repository, or of the copy of its files that TROUPE_TEST_FILES names.
std::filesystem::path source_dir();

}  // namespace troupe::test
