#pragma once

#include "troupe/actors/caf/exchange.hpp"

namespace troupe::actors {

/// The actor quits once the last handle is gone and its queue has run.
StreamPtr spawn_stream(Exchange& exchange, int threads, Device device);

}  // namespace troupe::actors
