#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transport.hpp"

namespace troupe::actors {

/// An encoded message on its way to an actor of another node.
struct Letter {
  std::string to;
  std::string type;
  Parcel parcel;
};

/// What one end of a link tells the other. Each one with `chunk` set carries the next chunk of the
/// present letter's tensors; both ends know how long that is. An empty one is a heartbeat.
struct Segment {
  struct Layout {
    DType dtype = DType::f32;
    Shape shape;
    TROUPE_FIELDS(dtype, shape)
  };

  /// Begins a letter.
  struct Head {
    std::string to, type, body;
    std::vector<Layout> tensors;
    TROUPE_FIELDS(to, type, body, tensors)
  };

  std::optional<Head> head;
  bool chunk = false;
  int64_t credit = 0;  ///< Bytes that the sender of this has taken in since it last said so.

  TROUPE_FIELDS(head, chunk, credit)
};

/// One end of a connection. It cuts letters into segments, in order, and stops sending while the
/// other end is a window behind; until then a waiting letter costs no memory beyond its tensors.
class Link {
 public:
  using Transmit = std::function<void(Segment, Pieces payload)>;
  using Deliver = std::function<void(Letter)>;

  Link(std::unique_ptr<Transport> transport, Transmit transmit, Deliver deliver);

  void send(Letter letter);
  /// Throws if the segment breaks the protocol; the link is of no more use then.
  void receive(Segment segment, const Pieces& payload);

 private:
  /// A letter, and how far its tensors have got.
  struct Transfer {
    Letter letter;
    size_t tensor = 0;
    int64_t offset = 0;

    Pieces next_chunk();
    bool done() const { return tensor == letter.parcel.tensors.size(); }
  };

  void pump();

  std::unique_ptr<Transport> transport_;
  Transmit transmit_;
  Deliver deliver_;
  std::deque<Letter> waiting_;
  std::optional<Transfer> sending_;
  std::optional<Transfer> receiving_;
  int64_t in_flight_ = 0;  // Sent, and not yet credited.
  int64_t owed_ = 0;       // Received, and not yet credited.
};

}  // namespace troupe::actors
