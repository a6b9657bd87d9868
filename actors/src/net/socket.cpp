#include "net/socket.hpp"

#include <array>
#include <cerrno>
#include <future>
#include <memory>
#include <thread>

#include <netdb.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

namespace troupe::actors {
namespace {

struct Lookup {
  int status = 0;
  std::shared_ptr<addrinfo> found;
};

Lookup look_up(const HostPort& address, int flags = 0) {
  const addrinfo hints{.ai_flags = flags, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const std::string port = std::to_string(address.port);
  // No name at all means loopback, and needs no /etc/hosts, which a bare system lacks.
  const char* name = address.host == "localhost" ? nullptr : address.host.c_str();
  const int status = ::getaddrinfo(name, port.c_str(), &hints, &found);
  if (status != 0) return {status};
  return {0, {found, ::freeaddrinfo}};
}

/// `getaddrinfo` cannot be interrupted, and the name server may be out of reach. So it runs on a
/// detached thread. Asio's resolver would queue other lookups behind it, and join it at the end.
Lookup look_up(const HostPort& address, const Deadline& deadline) {
  if (Lookup numeric = look_up(address, AI_NUMERICHOST); numeric.found) return numeric;
  const auto done = std::make_shared<Descriptor>(new_eventfd());
  std::packaged_task<Lookup()> task([address] { return look_up(address); });
  std::future<Lookup> result = task.get_future();
  std::thread([done, task = std::move(task)]() mutable {
    task();
    ::eventfd_write(done->get(), 1);
  }).detach();
  deadline.await(done->get(), POLLIN);
  return result.get();
}

/// Calls `attempt(socket, candidate)` for each of the host's addresses until one returns 0 rather
/// than an `errno` value. IPv4 goes first, so that "localhost" means one thing on every node.
Descriptor first_working(const Lookup& lookup, const auto& attempt) {
  if (!lookup.found) throw Error("the host is unknown ({})", ::gai_strerror(lookup.status));
  int first_error = 0;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const addrinfo* candidate = lookup.found.get(); candidate != nullptr;
         candidate = candidate->ai_next) {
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

/// A process that keeps dialling a free local port is in the end given that port for its own end,
/// and TCP then connects the socket to itself.
bool is_its_own_peer(int socket) {
  std::array<std::array<char, sizeof(sockaddr_storage)>, 2> ends{};
  socklen_t size = sizeof ends[0];
  return ::getsockname(socket, reinterpret_cast<sockaddr*>(ends[0].data()), &size) == 0 &&
         ::getpeername(socket, reinterpret_cast<sockaddr*>(ends[1].data()), &size) == 0 &&
         ends[0] == ends[1];
}

/// `get_name` says which end.
HostPort address_of(const Descriptor& socket, int (*get_name)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage own{};
  socklen_t size = sizeof own;
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  auto* generic = reinterpret_cast<sockaddr*>(&own);
  if (get_name(socket.get(), generic, &size) != 0 ||
      ::getnameinfo(generic, size, host.data(), host.size(), port.data(), port.size(),
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    throw Error("the socket's address is unknown");
  }
  return {host.data(), static_cast<uint16_t>(std::stoi(port.data()))};
}

}  // namespace

Descriptor listening_socket(const HostPort& address) {
  return first_working(look_up(address), [](int socket, const addrinfo& candidate) {
    const int on = 1;
    ::setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    const bool bound = ::bind(socket, candidate.ai_addr, candidate.ai_addrlen) == 0;
    return bound && ::listen(socket, SOMAXCONN) == 0 ? 0 : errno;
  });
}

Descriptor connected_socket(const HostPort& address, const Deadline& deadline) {
  return first_working(look_up(address, deadline), [&](int socket, const addrinfo& candidate) {
    if (::connect(socket, candidate.ai_addr, candidate.ai_addrlen) != 0 && errno != EINPROGRESS) {
      return errno;
    }
    deadline.await(socket, POLLOUT);
    int error = 0;
    socklen_t size = sizeof error;
    ::getsockopt(socket, SOL_SOCKET, SO_ERROR, &error, &size);
    if (error != 0 || !is_its_own_peer(socket)) return error;
    const linger at_once{.l_onoff = 1};  // Or the port would stay taken for a minute.
    ::setsockopt(socket, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
    return ECONNREFUSED;
  });
}

HostPort own_address(const Descriptor& socket) { return address_of(socket, ::getsockname); }

std::string host_towards(const HostPort& address, std::chrono::milliseconds patience) {
  return own_address(connected_socket(address, Deadline(patience))).host;
}

std::string peer_host(const HostPort& address, std::chrono::milliseconds patience) {
  return address_of(connected_socket(address, Deadline(patience)), ::getpeername).host;
}

}  // namespace troupe::actors
