#include "net/listener.hpp"

#include <algorithm>
#include <cerrno>
#include <thread>

#include <sys/resource.h>
#include <sys/socket.h>

namespace troupe::actors {
namespace {

size_t pending_limit() {
  rlimit descriptors{};
  ::getrlimit(RLIMIT_NOFILE, &descriptors);
  return std::clamp<size_t>(descriptors.rlim_cur / 4, 2, Listener::max_pending);
}

}  // namespace

Listener::Listener(Descriptor socket, Settings settings)
    : socket_(std::move(socket)), settings_(std::move(settings)) {
  using namespace std::chrono_literals;
  settings_.patience = std::clamp<std::chrono::milliseconds>(settings_.patience, 2s, 10s);
  loop_.post([this] {
    accept_batch();
    close_expired();
  });
}

// A batch is small, so that a member has many turns before a flood behind it can evict it.
void Listener::accept_batch() {
  const size_t limit = pending_limit();
  try {
    for (size_t i = 0; i <= limit / 16; ++i) {
      Descriptor socket(::accept4(socket_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
      if (!socket) {
        // After the first of a batch, these errors do not show that anybody is waiting.
        const bool is_short =
            errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM;
        if (is_short && i == 0) throw std::bad_alloc();
        break;
      }
      while (pending_.size() >= limit) evict_one();
      add_pending(std::move(socket));
    }
  } catch (const std::exception&) {
    // Memory or descriptors have run out. The pause keeps this thread from spinning meanwhile.
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    evict_one();
  }
  watcher_.await(IoWatcher::Ready::to_read);
}

void Listener::add_pending(Descriptor socket) {
  using enum IoWatcher::Ready;
  const auto entry = pending_.emplace(pending_.end());
  entry->deadline = std::chrono::steady_clock::now() + settings_.patience;
  entry->silent = std::move(socket);
  entry->watcher.emplace(loop_, entry->silent.get(), [this, entry](IoWatcher::Ready) {
    if (serve(*entry)) {
      entry->watcher->await(entry->session->has_unsent() ? to_write : to_read);
    } else {
      pending_.erase(entry);
    }
  });
  entry->watcher->await(to_read);
}

// A member is silent at first and then talks. Evicting the oldest of the larger of those two groups
// keeps a flood of either kind from pushing it out.
void Listener::evict_one() {
  if (pending_.empty()) return;
  const auto is_silent = [](const Pending& pending) { return !pending.session; };
  const bool mostly_silent = 2 * std::ranges::count_if(pending_, is_silent) >= std::ssize(pending_);
  pending_.erase(std::ranges::find(pending_, mostly_silent, is_silent));
}

void Listener::close_expired() {
  const auto now = std::chrono::steady_clock::now();
  while (!pending_.empty() && pending_.front().deadline <= now) pending_.pop_front();
  const auto next = pending_.empty() ? settings_.patience : pending_.front().deadline - now;
  loop_.post([this] { close_expired(); }, std::chrono::ceil<std::chrono::milliseconds>(next));
}

/// Returns whether the connection is still pending.
bool Listener::serve(Pending& pending) const try {
  if (!pending.session) {
    pending.session = std::make_shared<TlsSession>(settings_.tls, std::move(pending.silent),
                                                   TlsSession::Role::server);
  }
  TlsSession& session = *pending.session;
  session.send();
  if (pending.is_answered) return session.has_unsent();
  if (!session.receive()) return false;
  pending.is_authenticated = pending.is_authenticated || session.handshake();
  const auto packet = pending.is_authenticated ? pending.reader.take(session) : std::nullopt;
  if (!packet) return true;

  auto identity = decode<PeerIdentity>({*packet});
  const bool is_understood = protocol_mismatch(identity).empty();
  if (is_understood && identity.connection != 0 && identity.node != settings_.identity.node) {
    pending.watcher.reset();  // Before another thread can close the socket.
    settings_.admit({std::move(pending.session), std::move(identity)});
    return false;
  }
  write_packet(session, encode(settings_.identity).body);
  if (is_understood) write_packet(session, settings_.report());
  pending.is_answered = true;
  session.send();
  return session.has_unsent();
} catch (const std::exception&) {
  return false;  // Nothing is logged, or a stranger could fill the disk.
}

}  // namespace troupe::actors
