#include "net/listener.hpp"

#include <algorithm>
#include <cerrno>
#include <vector>

#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "net/deadline.hpp"

namespace troupe::actors {
namespace {

/// How long to wait for memory or a descriptor to become free.
constexpr std::chrono::milliseconds shortage_pause(50);

size_t gate_places() {
  rlimit descriptors{};
  ::getrlimit(RLIMIT_NOFILE, &descriptors);
  return std::clamp<size_t>(descriptors.rlim_cur / 4, 2, Gate::most_visitors);
}

}  // namespace

Gate::Gate(Descriptor listener, Keeper keeper)
    : listener_(std::move(listener)),
      keeper_(std::move(keeper)),
      closing_(new_bell()),
      thread_([this] { watch(); }) {}

Gate::~Gate() {
  ring(closing_);
  thread_.join();
}

void Gate::watch() {
  for (pollfd closing{closing_.get(), POLLIN, 0}; ::poll(&closing, 1, 0) != 1;) try {
      take_turn();
    } catch (const std::bad_alloc&) {
      visitors_.clear();
      std::this_thread::sleep_for(shortage_pause);
    }
}

void Gate::take_turn() {
  std::vector<pollfd> wanted{{closing_.get(), POLLIN, 0}, {listener_.get(), POLLIN, 0}};
  wanted.reserve(2 + visitors_.size());
  for (const Visitor& visitor : visitors_) {
    const TlsSession* session = visitor.session.get();
    const bool is_owed = session != nullptr && session->has_unsent();
    wanted.push_back({session == nullptr ? visitor.silent.get() : session->socket(),
                      static_cast<short>(is_owed ? POLLOUT : POLLIN), 0});
  }
  int timeout = -1;
  if (!visitors_.empty()) {
    const auto left = visitors_.front().deadline - Clock::now();
    timeout = std::max(0, std::chrono::ceil<std::chrono::duration<int, std::milli>>(left).count());
  }
  ::poll(wanted.data(), wanted.size(), timeout);

  const auto now = Clock::now();
  auto event = wanted.begin() + 2;
  for (auto visitor = visitors_.begin(); visitor != visitors_.end(); ++event) {
    const bool stays = (event->revents == 0 || serve(*visitor)) && now < visitor->deadline;
    visitor = stays ? std::next(visitor) : visitors_.erase(visitor);
  }
  if (wanted[1].revents != 0) let_in();
}

// Only a few at a time, so that a member has many turns before a crowd behind it takes its place.
void Gate::let_in() {
  using namespace std::chrono_literals;
  const size_t places = gate_places();
  for (size_t i = 0; i <= places / 16; ++i) {
    Descriptor socket(::accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!socket) {
      if (errno != EMFILE && errno != ENFILE && errno != ENOBUFS && errno != ENOMEM) return;
      if (i > 0) return;  // Perhaps nobody else is waiting.
      std::this_thread::sleep_for(shortage_pause);
      make_room();
      return;
    }
    while (visitors_.size() >= places) make_room();
    const auto time = std::clamp<std::chrono::milliseconds>(keeper_.patience, 2s, 10s);
    visitors_.push_back({Clock::now() + time, std::move(socket)});
  }
}

// A member is silent at first and then talks. Taking from the larger of those two groups keeps a
// crowd of either kind from pushing it out.
void Gate::make_room() {
  if (visitors_.empty()) return;
  const auto is_silent = [](const Visitor& visitor) { return !visitor.session; };
  const bool mostly_silent =
      2 * std::ranges::count_if(visitors_, is_silent) >= std::ssize(visitors_);
  visitors_.erase(std::ranges::find(visitors_, mostly_silent, is_silent));
}

/// Returns whether the visitor stays.
bool Gate::serve(Visitor& visitor) const try {
  if (!visitor.session) {
    visitor.session = std::make_shared<TlsSession>(keeper_.tls, std::move(visitor.silent),
                                                   TlsSession::Role::server);
  }
  TlsSession& session = *visitor.session;
  session.send();
  if (visitor.is_answered) return session.has_unsent();
  if (!session.receive()) return false;
  visitor.is_member = visitor.is_member || session.shake_hands();
  const auto packet = visitor.is_member ? visitor.reader.take(session) : std::nullopt;
  if (!packet) return true;

  auto card = decode<Card>({*packet});
  const bool is_understood = refusal(card).empty();
  if (is_understood && card.connection != 0 && card.node != keeper_.card.node) {
    keeper_.admit({std::move(visitor.session), std::move(card)});
    return false;
  }
  write_packet(session, encode(keeper_.card).body);
  if (is_understood) write_packet(session, keeper_.report());
  visitor.is_answered = true;
  return session.has_unsent();
} catch (const std::exception&) {
  return false;  // Nothing is logged, or a stranger could fill the disk.
}

}  // namespace troupe::actors
