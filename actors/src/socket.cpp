#include "socket.hpp"

#include <array>
#include <cerrno>
#include <memory>

#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>

namespace troupe::actors {
namespace {

/// Calls `attempt(socket, candidate)` for each of the host's addresses until one returns 0 rather
/// than an `errno` value. IPv4 goes first, so that "localhost" means one thing on every node.
Descriptor first_working(const HostPort& address, const auto& attempt) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const std::string port = std::to_string(address.port);
  if (const int status = ::getaddrinfo(address.host.c_str(), port.c_str(), &hints, &found)) {
    throw Error("the host is unknown ({})", ::gai_strerror(status));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);

  int first_error = 0;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const addrinfo* candidate = found; candidate != nullptr; candidate = candidate->ai_next) {
      if (candidate->ai_family != family) continue;
      Descriptor socket(::socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
      const int error = socket ? attempt(socket.get(), *candidate) : errno;
      if (error == EADDRINUSE) throw Error("the port is taken");
      if (first_error == 0) first_error = error;
      if (error == 0) return socket;
    }
  }
  throw Error(system_message(first_error));
}

}  // namespace

Descriptor listening_socket(const HostPort& address) {
  return first_working(address, [](int socket, const addrinfo& candidate) {
    const int on = 1;
    ::setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    const bool bound = ::bind(socket, candidate.ai_addr, candidate.ai_addrlen) == 0;
    return bound && ::listen(socket, SOMAXCONN) == 0 ? 0 : errno;
  });
}

Descriptor connected_socket(const HostPort& address, std::chrono::milliseconds patience) {
  return first_working(address, [patience](int socket, const addrinfo& candidate) {
    if (::connect(socket, candidate.ai_addr, candidate.ai_addrlen) == 0) return 0;
    if (errno != EINPROGRESS) return errno;
    pollfd wanted{.fd = socket, .events = POLLOUT};
    if (::poll(&wanted, 1, static_cast<int>(patience.count())) != 1) return ETIMEDOUT;
    int error = 0;
    socklen_t size = sizeof error;
    ::getsockopt(socket, SOL_SOCKET, SO_ERROR, &error, &size);
    return error;
  });
}

std::string host_towards(const HostPort& address, std::chrono::milliseconds patience) {
  const Descriptor socket = connected_socket(address, patience);
  sockaddr_storage own{};
  socklen_t size = sizeof own;
  std::array<char, NI_MAXHOST> host{};
  auto* generic = reinterpret_cast<sockaddr*>(&own);
  if (::getsockname(socket.get(), generic, &size) != 0 ||
      ::getnameinfo(generic, size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST) != 0) {
    throw Error("this machine's own address is unknown");
  }
  return host.data();
}

}  // namespace troupe::actors
