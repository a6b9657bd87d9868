#pragma once

#include <functional>

#include "troupe/actors/node.hpp"

namespace troupe {

/// Lets the node's actors work while `goes_on`, or until a signal has come and no driver needs the
/// node any more. The caller must hold a `DeferInterrupts`.
void serve(Node& node, const std::function<bool()>& goes_on);

}  // namespace troupe
