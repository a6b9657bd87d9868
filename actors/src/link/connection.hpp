#pragma once

#include "link/transport.hpp"
#include "net/event_loop.hpp"
#include "net/peer_identity.hpp"

namespace troupe::actors {

/// The unit of traffic between two endpoints.
struct Frame {
  std::string control;
  Pieces payload;  ///< Tensor bytes. They arrive as one piece.
};

/// Carries frames over an authenticated session. Call it on the loop's thread alone. Destroying it
/// does not wait for the other end, which may be frozen.
class Connection {
 public:
  /// `on_end` is called when the connection closes or fails. Neither function may destroy it.
  Connection(EventLoop& loop, std::shared_ptr<TlsSession> session,
             std::function<void(Frame)> on_frame, std::function<void(std::string cause)> on_end);

  /// Writes at once, and keeps what the socket does not take.
  void send(std::string_view control, const Pieces& payload = {});

  /// Whether any byte has arrived since the last call, even if no frame is complete.
  bool take_activity() { return std::exchange(is_active_, false); }

 private:
  void flush();
  void receive();
  void read_frames();

  std::shared_ptr<TlsSession> session_;
  std::function<void(Frame)> on_frame_;
  std::function<void(std::string cause)> on_end_;
  IoWatcher watcher_;
  PacketReader reader_;
  std::optional<Frame> incoming_;  // While its payload arrives.
  size_t payload_filled_ = 0;
  bool is_active_ = false;
};

}  // namespace troupe::actors
