#pragma once

// CAF connects without a deadline and reports no cause, so each address is first tried with a plain
// socket. Both functions return the numeric host that worked, or throw an `Error` with the cause.

#include <chrono>
#include <string>

#include "troupe/actors/address.hpp"

namespace troupe::actors {

std::string probe_listening(const HostPort& address);
std::string probe_connecting(const HostPort& address, std::chrono::milliseconds patience);

}  // namespace troupe::actors
