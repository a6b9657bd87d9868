#pragma once

// What a process does when it runs into its limits on address space or on threads.
//
// CAF cannot recover from a thread that fails to start: it aborts or hangs. OpenMP calls `exit`.
// So callers first check with `require_threads`, which throws. A shortage that comes after the
// check ends the process with a message and status 1.

#include <string>

namespace troupe::actors {

/// Fits malloc to `ulimit -v`, and turns a crash for lack of memory or threads into that message.
/// Call it before starting threads. Only the first call does anything.
void adapt_to_limits();

/// Throws an `Error` that names the limits, unless `count` more threads can run at once.
void require_threads(int count);

/// Like `current_error`, but says which limit to raise if memory or threads have run out.
std::string current_error_with_limits();

/// Ends the process if the exception being handled means that memory or threads have run out.
void exit_if_out_of_resources();

}  // namespace troupe::actors
