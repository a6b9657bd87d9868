#pragma once

// Puts our own sockets under CAF's TLS sessions, for its broker to use.
//
// CAF's own way connects without a deadline, reports no cause and can hand out a dead peer from its
// cache. Worse, it leaves a failed session's error in OpenSSL's per-thread queue, where the next
// session takes it for its own: any stranger who connects and hangs up would cut a live link.

#include <caf/actor_system.hpp>
#include <caf/io/doorman.hpp>
#include <caf/io/scribe.hpp>

#include "troupe/tensor/file.hpp"

namespace troupe::actors {

caf::io::scribe_ptr tls_client(caf::actor_system& system, Descriptor socket);
caf::io::doorman_ptr tls_server(caf::actor_system& system, Descriptor socket);

}  // namespace troupe::actors
