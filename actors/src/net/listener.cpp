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

size_t pending_limit() {
  rlimit descriptors{};
  ::getrlimit(RLIMIT_NOFILE, &descriptors);
  return std::clamp<size_t>(descriptors.rlim_cur / 4, 2, Listener::max_pending);
}

}  // namespace

Listener::Listener(Descriptor listener, Settings settings)
    : listener_(std::move(listener)),
      settings_(std::move(settings)),
      closing_(new_bell()),
      thread_([this] { watch(); }) {}

Listener::~Listener() {
  ring(closing_);
  thread_.join();
}

void Listener::watch() {
  for (pollfd closing{closing_.get(), POLLIN, 0}; ::poll(&closing, 1, 0) != 1;) try {
      take_turn();
    } catch (const std::bad_alloc&) {
      pending_.clear();
      std::this_thread::sleep_for(shortage_pause);
    }
}

void Listener::take_turn() {
  std::vector<pollfd> wanted{{closing_.get(), POLLIN, 0}, {listener_.get(), POLLIN, 0}};
  wanted.reserve(2 + pending_.size());
  for (const Pending& pending : pending_) {
    const TlsSession* session = pending.session.get();
    const bool is_owed = session != nullptr && session->has_unsent();
    wanted.push_back({session == nullptr ? pending.silent.get() : session->socket(),
                      static_cast<short>(is_owed ? POLLOUT : POLLIN), 0});
  }
  int timeout = -1;
  if (!pending_.empty()) {
    const auto left = pending_.front().deadline - Clock::now();
    timeout = std::max(0, std::chrono::ceil<std::chrono::duration<int, std::milli>>(left).count());
  }
  ::poll(wanted.data(), wanted.size(), timeout);

  const auto now = Clock::now();
  auto event = wanted.begin() + 2;
  for (auto pending = pending_.begin(); pending != pending_.end(); ++event) {
    const bool stays = (event->revents == 0 || serve(*pending)) && now < pending->deadline;
    pending = stays ? std::next(pending) : pending_.erase(pending);
  }
  if (wanted[1].revents != 0) let_in();
}

// Only a few at a time, so that a member has many turns before a crowd behind it takes its place.
void Listener::let_in() {
  using namespace std::chrono_literals;
  const size_t places = pending_limit();
  for (size_t i = 0; i <= places / 16; ++i) {
    Descriptor socket(::accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!socket) {
      if (errno != EMFILE && errno != ENFILE && errno != ENOBUFS && errno != ENOMEM) return;
      if (i > 0) return;  // Perhaps nobody else is waiting.
      std::this_thread::sleep_for(shortage_pause);
      make_room();
      return;
    }
    while (pending_.size() >= places) make_room();
    const auto time = std::clamp<std::chrono::milliseconds>(settings_.patience, 2s, 10s);
    pending_.push_back({Clock::now() + time, std::move(socket)});
  }
}

// A member is silent at first and then talks. Taking from the larger of those two groups keeps a
// crowd of either kind from pushing it out.
void Listener::make_room() {
  if (pending_.empty()) return;
  const auto is_silent = [](const Pending& pending) { return !pending.session; };
  const bool mostly_silent = 2 * std::ranges::count_if(pending_, is_silent) >= std::ssize(pending_);
  pending_.erase(std::ranges::find(pending_, mostly_silent, is_silent));
}

/// Returns whether the pending stays.
bool Listener::serve(Pending& pending) const try {
  if (!pending.session) {
    pending.session = std::make_shared<TlsSession>(settings_.tls, std::move(pending.silent),
                                                   TlsSession::Role::server);
  }
  TlsSession& session = *pending.session;
  session.send();
  if (pending.is_answered) return session.has_unsent();
  if (!session.receive()) return false;
  pending.is_member = pending.is_member || session.shake_hands();
  const auto packet = pending.is_member ? pending.reader.take(session) : std::nullopt;
  if (!packet) return true;

  auto identity = decode<PeerIdentity>({*packet});
  const bool is_understood = refusal(identity).empty();
  if (is_understood && identity.connection != 0 && identity.node != settings_.identity.node) {
    settings_.admit({std::move(pending.session), std::move(identity)});
    return false;
  }
  write_packet(session, encode(settings_.identity).body);
  if (is_understood) write_packet(session, settings_.report());
  pending.is_answered = true;
  return session.has_unsent();
} catch (const std::exception&) {
  return false;  // Nothing is logged, or a stranger could fill the disk.
}

}  // namespace troupe::actors
