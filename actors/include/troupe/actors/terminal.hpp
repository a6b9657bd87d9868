#pragma once

// Troupe's own, and not part of the compatibility promise.

namespace troupe {

/// Whether escape codes may be written to standard error: it is a terminal, TERM is not "dumb", and
/// NO_COLOR is unset or empty.
bool can_redraw();

}  // namespace troupe
