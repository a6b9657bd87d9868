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
      stopped_(new_eventfd()),
      on_stop_(stop, [this] { ::eventfd_write(stopped_.get(), 1); }) {}

void Deadline::await(int descriptor, short events) const {
  std::array<pollfd, 2> wanted{{{stopped_.get(), POLLIN, 0}, {descriptor, events, 0}}};
  while (true) {
    const auto left =
        std::chrono::ceil<std::chrono::milliseconds>(end_ - std::chrono::steady_clock::now());
    if (left.count() <= 0) throw NodeError(timeout_cause(patience_));
    if (::poll(wanted.data(), wanted.size(), static_cast<int>(left.count())) < 0 &&
        errno != EINTR) {
      throw NodeError(system_message(errno));
    }
    if (wanted[0].revents != 0) throw NodeError(abandoned_cause);
    if (wanted[1].revents != 0) return;
  }
}

Descriptor new_eventfd() {
  Descriptor event(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!event) throw Error(system_message(errno));
  return event;
}

std::string timeout_cause(std::chrono::milliseconds patience) {
  return fmt::format("it did not answer for {} s", std::chrono::duration<double>(patience).count());
}

}  // namespace troupe::actors
