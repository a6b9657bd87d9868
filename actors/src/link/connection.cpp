// A frame is a packet that holds the control bytes and the payload's length, and then the payload.

#include "link/connection.hpp"

#include "troupe/tensor/creation.hpp"

namespace troupe::actors {
namespace {

using PayloadLength = uint32_t;

std::span<char> chars_of(const Piece& piece) {
  return {reinterpret_cast<char*>(piece.bytes.data()), piece.bytes.size()};
}

/// The frame that `packet` begins, with room for its payload.
Frame begin_frame(std::string packet) {
  const size_t end = packet.size() - std::min(packet.size(), sizeof(PayloadLength));
  const auto bytes = decode<PayloadLength>({packet.substr(end)});
  if (bytes > chunk_bytes) throw Error("a frame claims {} bytes", bytes);
  packet.resize(end);
  if (bytes == 0) return {std::move(packet)};
  const Tensor buffer = empty({bytes}, DType::u8);
  return {std::move(packet), {{buffer, {buffer.raw_data(), bytes}}}};
}

}  // namespace

Connection::Connection(EventLoop& loop, std::shared_ptr<TlsSession> session,
                       std::function<void(Frame)> on_frame, std::function<void(std::string)> on_end)
    : session_(std::move(session)),
      on_frame_(std::move(on_frame)),
      on_end_(std::move(on_end)),
      watcher_(loop, session_->socket(), [this](IoWatcher::Ready ready) {
        ready == IoWatcher::Ready::to_read ? receive() : flush();
      }) {
  session_->grow_buffer();
  flush();
  receive();  // The session may already hold more than the peer's identity.
}

void Connection::send(std::string_view control, const Pieces& payload) {
  const auto bytes = static_cast<PayloadLength>(bytes_in(payload));
  write_packet(*session_, std::string(control).append(encode(bytes).body));
  for (const Piece& piece : payload) session_->write(chars_of(piece));
  flush();
}

void Connection::flush() {
  session_->send();
  if (session_->has_unsent()) watcher_.await(IoWatcher::Ready::to_write);
}

void Connection::receive() try {
  const bool is_open = session_->receive();
  is_active_ = true;
  read_frames();
  is_open ? watcher_.await(IoWatcher::Ready::to_read) : on_end_("its connection closed");
} catch (const std::exception&) {
  on_end_(fmt::format("reading from it failed: {}", current_error()));
}

void Connection::read_frames() {
  while (true) {
    if (!incoming_) {
      auto packet = reader_.take(*session_, UINT32_MAX);
      if (!packet) return;
      incoming_ = begin_frame(*std::move(packet));
    }
    const Pieces& payload = incoming_->payload;
    if (!payload.empty() && !session_->fill(chars_of(payload[0]), payload_filled_)) return;
    on_frame_(*std::exchange(incoming_, std::nullopt));
  }
}

}  // namespace troupe::actors
