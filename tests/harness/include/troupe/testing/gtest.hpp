#pragma once

// This is all that knows GoogleTest, so a program may link any version of it.

#include <gtest/gtest.h>

#include "troupe/testing/processes.hpp"

namespace troupe::test {

/// The rest of a GoogleTest program's `main`. Register models and functions first.
inline int run_tests(int argc, char** argv) {
  return serve_or_test(argc, argv, [&] {
    ::testing::InitGoogleTest(&argc, argv);
    return RUN_ALL_TESTS();
  });
}

}  // namespace troupe::test
