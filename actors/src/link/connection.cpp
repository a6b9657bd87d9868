#include "link/connection.hpp"

#include <cstring>

#include <caf/actor_registry.hpp>
#include <caf/io/basp_broker.hpp>
#include <caf/io/middleman.hpp>
#include <caf/io/network/default_multiplexer.hpp>
#include <caf/io/network/event_handler.hpp>
#include <caf/io/scribe.hpp>

namespace troupe::actors {
namespace {

namespace net = caf::io::network;

constexpr caf::atom_value frame_receiver = caf::atom("endpoint");

caf::node_id route_for(ConnectionId connection) {
  caf::node_id::default_data::host_id_type host{};
  std::memcpy(host.data(), &connection, sizeof connection);
  return caf::make_node_id(1, host);
}

}  // namespace

/// Tells a function what CAF's loop finds on a socket that is someone else's to close.
class SocketEvents final : public net::event_handler {
 public:
  SocketEvents(caf::actor_system& system, int socket, std::function<void(net::operation)> handle)
      : event_handler(dynamic_cast<net::default_multiplexer&>(system.middleman().backend()),
                      socket),
        handle_(std::move(handle)) {}
  SocketEvents(const SocketEvents&) = delete;
  SocketEvents& operator=(const SocketEvents&) = delete;
  ~SocketEvents() override { fd_ = net::invalid_native_socket; }

  void want(net::operation operation, bool wanted) {
    if (wanted) {
      backend().add(operation, fd(), this);
    } else {
      backend().del(operation, fd(), this);
    }
  }

  void handle_event(net::operation operation) override { handle_(operation); }
  void removed_from_loop(net::operation /*operation*/) override {}
  void graceful_shutdown() override {}

 private:
  std::function<void(net::operation)> handle_;
};

/// Unlike CAF's own, it writes at once, and asks the loop for help only when the socket is full.
class Connection::Scribe final : public caf::io::scribe {
 public:
  Scribe(caf::actor_system& system, const AuthenticatedPeer& peer, std::function<void()> on_end)
      : scribe(
            caf::io::connection_handle::from_int(static_cast<int64_t>(peer.identity.connection))),
        session_(peer.session),
        on_end_(std::move(on_end)),
        events_(system, session_->socket(), [this](net::operation event) { handle(event); }) {
    session_->widen();
  }

  void start() {
    add_to_loop();
    flush();
    // The session may have received more than the identity, which the loop cannot know.
    events_.backend().post([self = caf::intrusive_ptr(this)] { self->take_in(); });
  }

  void end_quietly() {
    on_end_ = [] {};
    graceful_shutdown();
  }

  std::vector<char>& wr_buf() override { return to_write_; }
  std::vector<char>& rd_buf() override { return read_; }
  void configure_read(caf::io::receive_policy::config policy) override { wanted_ = policy.second; }
  void ack_writes(bool /*enable*/) override {}
  void add_to_loop() override { events_.want(net::operation::read, true); }
  void remove_from_loop() override { events_.want(net::operation::read, false); }
  std::string addr() const override { return ""; }
  uint16_t port() const override { return 0; }

  void flush() override {
    if (detached()) return;
    if (!to_write_.empty()) session_->write(to_write_);
    to_write_.clear();
    events_.want(net::operation::write, session_->has_unsent());
  }

  void graceful_shutdown() override {
    if (detached()) return;
    // The loop refers to this until the end of its present round.
    events_.backend().post([self = caf::intrusive_ptr(this)] {});
    events_.want(net::operation::write, false);
    detach(&events_.backend(), false);
    on_end_();
  }

 private:
  void handle(net::operation event) {
    if (detached()) return;
    if (event == net::operation::write) {
      session_->send();
      flush();
    } else if (event == net::operation::read && session_->receive()) {
      take_in();
    } else {
      graceful_shutdown();
    }
  }

  void take_in() try {
    while (!detached()) {
      read_.resize(wanted_);
      const size_t count = session_->read(std::span(read_).subspan(filled_));
      if (count == 0) return;
      filled_ += count;
      if (filled_ == wanted_) consume(&events_.backend(), read_.data(), std::exchange(filled_, 0));
    }
  } catch (const std::exception&) {
    graceful_shutdown();
  }

  std::shared_ptr<TlsSession> session_;
  std::function<void()> on_end_;
  SocketEvents events_;
  std::vector<char> to_write_;
  std::vector<char> read_;
  size_t wanted_ = caf::io::basp::header_size;
  size_t filled_ = 0;
};

Connection::Connection(caf::actor_system& system, const AuthenticatedPeer& peer,
                       std::function<void()> on_end)
    : id_(peer.identity.connection),
      route_(route_for(id_)),
      handle_of_broker_(system.middleman().named_broker<caf::io::basp_broker>(caf::atom("BASP"))),
      broker_(caf::actor_cast<caf::io::basp_broker*>(handle_of_broker_)),
      scribe_(caf::make_counted<Scribe>(system, peer, std::move(on_end))) {
  broker_->add_scribe(scribe_);
  broker_->instance.tbl().add_direct(scribe_->hdl(), route_);
  scribe_->start();
}

Connection::~Connection() {
  scribe_->end_quietly();
  broker_->connection_cleanup(scribe_->hdl(), caf::sec::none);
}

void Connection::send(std::string control, Pieces payload) const {
  if (scribe_->detached()) return;
  broker_->instance.dispatch(&broker_->system().middleman().backend(), nullptr, {}, route_,
                             static_cast<uint64_t>(frame_receiver),
                             caf::io::basp::header::named_receiver_flag, caf::make_message_id(),
                             caf::make_message(Frame{id_, std::move(control), std::move(payload)}));
}

void Connection::deliver_to(caf::actor_system& system, const caf::actor& endpoint) {
  if (endpoint) {
    system.registry().put(frame_receiver, endpoint);
  } else {
    system.registry().erase(frame_receiver);
  }
}

}  // namespace troupe::actors
