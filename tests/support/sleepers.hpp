#pragma once

// For tests of what must wait. That a thread has got as far as it can is an event which the kernel
// reports, whereas a pause of the test's own only makes it likely.

#include <vector>

#include <sys/types.h>

namespace troupe::test {

/// Returns once the thread with that `gettid` is blocked. Both throw after two minutes.
void await_asleep(pid_t thread);

/// Returns once every thread of those processes is blocked, the calling one aside.
void await_all_asleep(const std::vector<pid_t>& processes);

}  // namespace troupe::test
