#pragma once

// Non-blocking TCP sockets. These functions throw an `Error` that gives only the cause.
// Asio cannot open a socket as close-on-exec, so a node started meanwhile would inherit it.

#include "net/deadline.hpp"
#include "troupe/actors/address.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe::actors {

Descriptor listening_socket(const HostPort& address);
Descriptor connected_socket(const HostPort& address, const Deadline& deadline);

/// This end of `socket`.
HostPort own_address(const Descriptor& socket);

/// This machine's own address on the way to `address`. Throws if nothing listens there.
std::string host_towards(const HostPort& address, std::chrono::milliseconds patience);
/// The numeric address at which that same connection arrives.
std::string peer_host(const HostPort& address, std::chrono::milliseconds patience);

}  // namespace troupe::actors
