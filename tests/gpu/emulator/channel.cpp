#include "channel.hpp"

#include <array>
#include <cstring>
#include <utility>

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

namespace troupe::emulator {
namespace {

constexpr int socket_flags = SOCK_NONBLOCK | SOCK_CLOEXEC;

/// Makes a socket and calls `bind` or `connect` on it. Gives -1 if that fails.
int open_socket(const std::string& name, decltype(&::connect) attach) {
  sockaddr_un address{.sun_family = AF_UNIX};
  name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  const int socket = ::socket(AF_UNIX, SOCK_STREAM | socket_flags, 0);
  if (attach(socket, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0) return socket;
  ::close(socket);
  return -1;
}

}  // namespace

Channel& Channel::operator=(Channel&& other) noexcept {
  std::swap(socket_, other.socket_);
  out_.swap(other.out_);
  in_.swap(other.in_);
  return *this;
}

Channel::~Channel() {
  if (is_open()) ::close(socket_);
}

Channel Channel::listen(const std::string& name) {
  Channel listener(open_socket(name, ::bind));
  ::listen(listener.socket_, SOMAXCONN);
  return listener;
}

Channel Channel::connect(const std::string& name) { return Channel(open_socket(name, ::connect)); }
Channel Channel::accept() const {
  return Channel(::accept4(socket_, nullptr, nullptr, socket_flags));
}

void Channel::post(Message message) {
  message.header.bytes = message.payload.size();
  out_.append(reinterpret_cast<const char*>(&message.header), sizeof message.header);
  out_ += message.payload;
}

bool Channel::flush() {
  if (out_.empty()) return true;
  if (const ssize_t sent = ::send(socket_, out_.data(), out_.size(), MSG_NOSIGNAL); sent > 0)
    out_.erase(0, sent);
  return out_.empty();
}

std::optional<Message> Channel::take() {
  std::array<char, 1 << 16> buffer;
  for (ssize_t got = 0; (got = ::recv(socket_, buffer.data(), buffer.size(), 0)) > 0;) {
    in_.append(buffer.data(), got);
  }
  Message message;
  constexpr size_t start = sizeof message.header;
  if (in_.size() < start) return {};
  std::memcpy(&message.header, in_.data(), start);
  if (in_.size() < start + message.header.bytes) return {};
  message.payload = in_.substr(start, message.header.bytes);
  in_.erase(0, start + message.header.bytes);
  return message;
}

}  // namespace troupe::emulator
