#pragma once

#include <string>

#include <caf/deserializer.hpp>
#include <caf/serializer.hpp>

#include "link/transport.hpp"

namespace troupe::actors {

/// The one type that CAF carries between nodes. Both parts are raw bytes to it, because its own
/// serializer is slow on arrays, and corrupts or hangs on some floats.
struct Frame {
  uint64_t connection = 0;
  std::string control;
  Pieces payload;  ///< Arrives as one piece.
};

caf::error inspect(caf::serializer& out, Frame& frame);
caf::error inspect(caf::deserializer& in, Frame& frame);

}  // namespace troupe::actors
