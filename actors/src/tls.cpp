#include "tls.hpp"

#include <caf/io/abstract_broker.hpp>
#include <caf/io/middleman.hpp>
#include <caf/io/network/default_multiplexer.hpp>
#include <caf/io/network/doorman_impl.hpp>
#include <caf/io/network/stream_impl.hpp>
#include <caf/openssl/session.hpp>
#include <openssl/err.h>

namespace troupe::actors {
namespace {

namespace net = caf::io::network;

net::default_multiplexer& multiplexer_of(caf::actor_system& system) {
  return dynamic_cast<net::default_multiplexer&>(system.middleman().backend());
}

template <class T>
T or_default(const caf::expected<T>& value) {
  return value ? *value : T{};
}

/// A session that starts each call with an empty error queue, as OpenSSL requires.
struct Session {
  caf::openssl::session_ptr tls;

  net::rw_state read_some(size_t& done, int socket, void* into, size_t size) const {
    ERR_clear_error();
    return tls->read_some(done, socket, into, size);
  }
  net::rw_state write_some(size_t& done, int socket, const void* from, size_t size) const {
    ERR_clear_error();
    return tls->write_some(done, socket, from, size);
  }
  bool must_read_more(int socket, size_t wanted) const {
    return tls->must_read_more(socket, wanted);
  }
};

class TlsScribe final : public caf::io::scribe {
 public:
  /// Null if the handshake has failed already.
  static caf::io::scribe_ptr over(caf::actor_system& system, Descriptor socket, bool accepted) {
    ERR_clear_error();
    Session session{caf::openssl::make_session(system, socket.get(), accepted)};
    if (!session.tls) return nullptr;
    return caf::make_counted<TlsScribe>(multiplexer_of(system), socket.release(),
                                        std::move(session));
  }

  TlsScribe(net::default_multiplexer& multiplexer, int socket, Session session)
      : scribe(net::conn_hdl_from_socket(socket)),
        stream_(multiplexer, socket, std::move(session)) {}

  std::vector<char>& wr_buf() override { return stream_.wr_buf(); }
  std::vector<char>& rd_buf() override { return stream_.rd_buf(); }
  void ack_writes(bool enable) override { stream_.ack_writes(enable); }
  void flush() override { stream_.flush(this); }
  void add_to_loop() override { stream_.activate(this); }
  void remove_from_loop() override { stream_.passivate(); }
  std::string addr() const override { return or_default(net::remote_addr_of_fd(stream_.fd())); }
  uint16_t port() const override { return or_default(net::remote_port_of_fd(stream_.fd())); }

  void configure_read(caf::io::receive_policy::config policy) override {
    stream_.configure_read(policy);
    if (std::exchange(started_, true)) return;
    stream_.start(this);
    stream_.force_empty_write(this);  // The handshake may have to write before anyone else does.
  }

  void graceful_shutdown() override {
    stream_.graceful_shutdown();
    detach(&stream_.backend(), false);
  }

 private:
  net::stream_impl<Session> stream_;
  bool started_ = false;
};

class TlsDoorman final : public net::doorman_impl {
 public:
  using doorman_impl::doorman_impl;

  bool new_connection() override {
    Descriptor socket(acceptor_.accepted_socket());
    if (detached() || !net::nonblocking(socket.get(), true)) return false;
    const caf::io::scribe_ptr scribe = TlsScribe::over(parent()->system(), std::move(socket), true);
    if (!scribe) return false;
    parent()->add_scribe(scribe);
    return doorman::new_connection(&acceptor_.backend(), scribe->hdl());
  }
};

}  // namespace

caf::io::scribe_ptr tls_client(caf::actor_system& system, Descriptor socket) {
  return TlsScribe::over(system, std::move(socket), false);
}

caf::io::doorman_ptr tls_server(caf::actor_system& system, Descriptor socket) {
  return caf::make_counted<TlsDoorman>(multiplexer_of(system), socket.release());
}

}  // namespace troupe::actors
