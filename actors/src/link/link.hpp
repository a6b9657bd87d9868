#pragma once

#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "link/transport.hpp"

namespace troupe::actors {

/// An encoded message on its way to an actor of another node.
struct Envelope {
  std::string to;
  std::string type;
  Parcel parcel;
  uint64_t ticket = 0;
};

/// Throws an `InputError` if `parcel` is past a limit of size, and otherwise returns its bytes.
int64_t check_limits(const Parcel& parcel, int64_t max_tensor_bytes);

struct TensorLayout {
  DType dtype = DType::f32;
  std::vector<int64_t> shape;
  TROUPE_FIELDS(dtype, shape)
};

/// All of an envelope but the bytes of its tensors.
struct EnvelopeHeader {
  std::string to, type, body;
  uint64_t ticket = 0;
  std::vector<TensorLayout> tensors;
  TROUPE_FIELDS(to, type, body, ticket, tensors)
};

/// The next bytes of the present envelope's tensors.
struct Chunk {
  int64_t bytes = 0;
  bool is_last = false;
  uint64_t number = 0;  ///< From 0. Segments in the local pipe may overtake those over TLS.
  TROUPE_FIELDS(bytes, is_last, number)
};

/// What one end of a link tells the other. An empty one is a heartbeat.
struct Segment {
  std::optional<EnvelopeHeader> header;
  std::optional<Chunk> chunk;
  int64_t credit = 0;  ///< Bytes that this segment's sender has received since its last credit.

  TROUPE_FIELDS(header, chunk, credit)
};

/// One end of a connection. It cuts envelopes into segments, in order, and stops sending while the
/// other end is a window behind; until then a waiting envelope costs no memory beyond its tensors.
class Link {
 public:
  using Transmit = std::function<void(Segment, Pieces payload)>;

  struct Recipient {
    /// Sees an envelope with stand-ins for its tensors, before they are allocated, and may throw.
    std::function<void(const Envelope&)> inspect;
    std::function<void(const Envelope&)> deliver;
    /// Is told of an envelope that is discarded. The link goes on, unless this throws.
    std::function<void(const Envelope&, const std::exception_ptr& error)> refuse;
  };

  Link(std::unique_ptr<Transport> transport, Transmit transmit, Recipient recipient);

  /// Queues an envelope for `pump`.
  void send(Envelope envelope);
  /// Transmits up to about a chunk's worth. Returns true if the window has room for more.
  bool pump();
  /// Throws if the segment breaks the protocol; the link is of no more use then.
  void receive(Segment segment, const Pieces& payload);

 private:
  /// An envelope, and how far its tensors have got.
  struct Transfer {
    Envelope envelope;
    size_t tensor = 0;
    int64_t offset = 0;
    bool is_refused = false;

    Pieces next_chunk();
    bool done() const { return tensor == envelope.parcel.tensors.size(); }
  };

  void receive_in_order(Segment segment, const Pieces& payload);
  Transfer admit(EnvelopeHeader header) const;
  void take(Chunk chunk, const Pieces& payload);

  std::unique_ptr<Transport> transport_;
  Transmit transmit_;
  Recipient recipient_;
  std::deque<Envelope> waiting_;
  std::optional<Transfer> sending_;
  std::optional<Transfer> receiving_;
  std::map<uint64_t, std::pair<Segment, Pieces>> early_;  // Arrived out of order.
  uint64_t chunks_sent_ = 0;
  uint64_t chunks_received_ = 0;
  int64_t in_flight_ = 0;  // Sent, and not yet credited.
  int64_t owed_ = 0;       // Received, and not yet credited.
};

}  // namespace troupe::actors
