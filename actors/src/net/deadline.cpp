#include "net/deadline.hpp"

#include <algorithm>
#include <array>
#include <cerrno>

#include <poll.h>
#include <sys/eventfd.h>

#include "troupe/actors/address.hpp"

namespace troupe::actors {

Deadline::Deadline(std::chrono::milliseconds patience, const std::stop_token& stop)
    : patience_(patience),
      end_(std::chrono::steady_clock::now() +
           std::min<std::chrono::milliseconds>(patience, std::chrono::weeks(1))),
      stopped_(new_bell()),
      on_stop_(stop, [this] { ring(stopped_); }) {}

void Deadline::await(int descriptor, short events) const {
  std::array<pollfd, 2> wanted{{{stopped_.get(), POLLIN, 0}, {descriptor, events, 0}}};
  while (true) {
    const auto left =
        std::chrono::ceil<std::chrono::milliseconds>(end_ - std::chrono::steady_clock::now());
    if (left.count() <= 0) throw NodeError(silence(patience_));
    if (::poll(wanted.data(), wanted.size(), static_cast<int>(left.count())) < 0 &&
        errno != EINTR) {
      throw NodeError(system_message(errno));
    }
    if (wanted[0].revents != 0) throw NodeError(abandonment);
    if (wanted[1].revents != 0) return;
  }
}

Descriptor new_bell() {
  Descriptor bell(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!bell) throw Error(system_message(errno));
  return bell;
}

void ring(const Descriptor& bell) { ::eventfd_write(bell.get(), 1); }

std::string silence(std::chrono::milliseconds patience) {
  return fmt::format("it did not answer for {} s", std::chrono::duration<double>(patience).count());
}

}  // namespace troupe::actors
