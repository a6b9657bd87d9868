#include "link.hpp"

#include <algorithm>

#include "troupe/tensor/creation.hpp"

namespace troupe::actors {
namespace {

/// What a segment counts against the window.
int64_t cost(const Segment& segment, const Pieces& chunk) {
  constexpr int64_t overhead = 256;
  int64_t bytes = overhead + (segment.head ? std::ssize(segment.head->body) : 0);
  for (const Piece& piece : chunk) bytes += std::ssize(piece.bytes);
  return bytes;
}

Segment::Head head_of(Letter& letter) {
  Segment::Head head{letter.to, letter.type, std::move(letter.parcel.body)};
  for (const Tensor& x : letter.parcel.tensors) head.tensors.push_back({x.dtype(), x.shape()});
  return head;
}

Letter letter_for(Segment::Head head) {
  Letter letter{std::move(head.to), std::move(head.type), {std::move(head.body)}};
  for (const auto& [dtype, shape] : head.tensors)
    letter.parcel.tensors.push_back(empty(shape, dtype));
  return letter;
}

}  // namespace

Pieces Link::Transfer::next_chunk() {
  Pieces chunk;
  for (int64_t room = chunk_bytes; room > 0 && !done();) {
    const Tensor& x = letter.parcel.tensors[tensor];
    const int64_t count = std::min(room, x.bytes() - offset);
    chunk.push_back({x, {x.raw_data() + offset, static_cast<size_t>(count)}});
    room -= count;
    offset += count;
    if (offset == x.bytes()) {
      ++tensor;
      offset = 0;
    }
  }
  return chunk;
}

Link::Link(std::unique_ptr<Transport> transport, Transmit transmit, Deliver deliver)
    : transport_(std::move(transport)),
      transmit_(std::move(transmit)),
      deliver_(std::move(deliver)) {}

void Link::send(Letter letter) {
  waiting_.push_back(std::move(letter));
  pump();
}

void Link::pump() {
  while (in_flight_ + chunk_bytes <= window_bytes && (sending_ || !waiting_.empty())) {
    Segment segment{.chunk = true};
    if (!sending_) {
      sending_ = Transfer{std::move(waiting_.front())};
      waiting_.pop_front();
      segment.head = head_of(sending_->letter);
    }
    Pieces chunk = sending_->next_chunk();
    if (sending_->done()) sending_.reset();
    in_flight_ += cost(segment, chunk);
    transmit_(std::move(segment), transport_->put(std::move(chunk)));
  }
}

void Link::receive(Segment segment, const Pieces& payload) {
  in_flight_ -= segment.credit;
  if (segment.chunk) {
    if (segment.head.has_value() == receiving_.has_value())
      throw Error("a segment is out of order");
    if (segment.head) receiving_ = Transfer{letter_for(*segment.head)};
    const Pieces chunk = receiving_->next_chunk();
    transport_->take(payload, chunk);
    owed_ += cost(segment, chunk);
    if (receiving_->done()) deliver_(std::exchange(receiving_, {})->letter);
  }
  // Less than a chunk never stops the sender, so small letters need no answer.
  if (owed_ >= chunk_bytes) transmit_({.credit = std::exchange(owed_, 0)}, {});
  pump();
}

}  // namespace troupe::actors
