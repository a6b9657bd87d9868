#include "relay.hpp"

#include <array>
#include <cerrno>

#include <sys/socket.h>

#include "net/socket.hpp"

namespace troupe::test {
namespace {

/// Returns whether `from` is still open. It takes no more than `to` has accepted.
bool pass_on(const Descriptor& from, const Descriptor& to, size_t most = SIZE_MAX) {
  std::array<char, 1 << 16> bytes{};
  const ssize_t count = ::recv(from.get(), bytes.data(), std::min(bytes.size(), most), MSG_PEEK);
  if (count <= 0) return count < 0 && errno == EAGAIN;
  const ssize_t sent = ::send(to.get(), bytes.data(), count, MSG_NOSIGNAL);
  if (sent <= 0) return errno == EAGAIN;
  return ::recv(from.get(), bytes.data(), sent, 0) == sent;
}

}  // namespace

Relay::Relay(HostPort target)
    : target_(std::move(target)),
      listener_(actors::listening_socket({})),
      address_(actors::own_address(listener_)),
      thread_([this](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
          if (!is_cut_) carry();
          std::this_thread::sleep_for(std::chrono::milliseconds(1));
        }
      }) {}

void Relay::close_only(End end) {
  const std::scoped_lock lock(mutex_);
  for (Pair& pair : pairs_) {
    stranded_.push_back(std::move(end == End::dialler ? pair.target : pair.dialler));
  }
  pairs_.clear();
}

void Relay::carry() {
  const std::scoped_lock lock(mutex_);
  if (Descriptor dialler{
          ::accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)}) {
    const actors::Deadline deadline(std::chrono::minutes(1));
    pairs_.push_back({std::move(dialler), actors::connected_socket(target_, deadline)});
  }
  pairs_.remove_if([this](const Pair& pair) {
    return !pass_on(pair.dialler, pair.target, upload_bytes_) ||
           !pass_on(pair.target, pair.dialler);
  });
}

}  // namespace troupe::test
