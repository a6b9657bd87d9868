#pragma once

// For tests on GPUs. CTest runs two kinds of suite on the emulator, and `./run test gpu` runs them
// on hardware: those named Cuda*, which need GPUs, and those named Device*, which use
// `test_device()`.

#include <cstdlib>
#include <string_view>

#include <gtest/gtest.h>

#include "troupe/tensor/plugin.hpp"

namespace troupe::test {

inline Device cuda(int index = 0) { return {Device::Kind::cuda, index}; }

inline std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// The CPU, unless TROUPE_TEST_DEVICE is "cuda".
inline Device test_device() {
  return environment("TROUPE_TEST_DEVICE") == "cuda" ? cuda() : Device{};
}

/// If so, TROUPE_EMULATED_MEMORY sets each GPU's size in bytes, at any time.
inline bool is_emulated() { return environment("TROUPE_CUDA_PLUGIN").ends_with("_emulated.so"); }

}  // namespace troupe::test

/// Skips the rest of a test unless there are `count` GPUs, real or emulated.
#define REQUIRE_CUDA(count)                                           \
  if (::troupe::device_count(::troupe::Device::Kind::cuda) < (count)) \
  GTEST_SKIP() << "it needs " << (count) << " of CUDA's devices"
