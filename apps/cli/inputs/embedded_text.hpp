#pragma once

#include <string_view>

namespace troupe::cli {

/// Troupe's own manual and public headers: something to train on where no data is at hand.
std::string_view embedded_text();

}  // namespace troupe::cli
