#pragma once

#include <functional>
#include <set>
#include <vector>

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include "cpu/simd/simd.hpp"

namespace troupe::test {

/// Runs `check` with the kernels of each instruction set that the processor has.
inline void on_each_instruction_set(const std::function<void()>& check) {
  static const std::vector<int64_t> targets = hwy::SupportedAndGeneratedTargets();
  // From the plainest up, since a target that is not compiled falls back to a plainer one.
  std::set<const cpu::Simd*> seen;
  for (const int64_t target : std::vector(targets.rbegin(), targets.rend())) {
    hwy::SetSupportedTargetsForTest(target);
    hwy::GetChosenTarget().DeInit();
    SCOPED_TRACE(hwy::TargetName(target));
    if (seen.insert(&cpu::simd()).second) check();
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace troupe::test
