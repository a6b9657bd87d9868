#include "link/link.hpp"

#include <algorithm>
#include <array>

#include "troupe/tensor/creation.hpp"

namespace troupe::actors {
namespace {

/// What a segment counts against the window.
int64_t cost(const Segment& segment) {
  constexpr int64_t overhead = 256;
  return overhead + (segment.header ? std::ssize(segment.header->body) : 0) + segment.chunk->bytes;
}

EnvelopeHeader header_of(Envelope& envelope) {
  EnvelopeHeader header{envelope.to, envelope.type, std::move(envelope.parcel.body),
                        envelope.ticket};
  for (const Tensor& x : envelope.parcel.tensors) {
    header.tensors.push_back({x.dtype(), {x.shape().begin(), x.shape().end()}});
  }
  return header;
}

void check_tensor_count(int64_t count) {
  if (count > wire::max_tensors) {
    throw InputError("the message has {} tensors, and the limit is {}", count, wire::max_tensors);
  }
}

/// A tensor of zeros that takes no memory. Throws if no tensor can have that layout.
Tensor stand_in(const TensorLayout& layout) {
  class Zero final : public Storage {
   public:
    Zero() : Storage({}, reinterpret_cast<std::byte*>(&zero_), sizeof zero_) {}

   private:
    alignas(int64_t) std::array<std::byte, size_of(DType::q8)> zero_{};  // The widest element.
  };
  const Shape shape(layout.shape);
  return {std::make_shared<Zero>(), layout.dtype, shape,
          Strides(std::vector<int64_t>(shape.size()))};
}

}  // namespace

int64_t bytes_in(const Pieces& pieces) {
  int64_t bytes = 0;
  for (const Piece& piece : pieces) bytes += std::ssize(piece.bytes);
  return bytes;
}

int64_t check_limits(const Parcel& parcel, int64_t max_tensor_bytes) {
  if (std::ssize(parcel.body) > wire::max_body_bytes) {
    throw InputError(
        "the message has {} bytes outside tensors, and the limit is {} MiB; "
        "send large data as a tensor",
        parcel.body.size(), wire::max_body_bytes >> 20);
  }
  check_tensor_count(std::ssize(parcel.tensors));
  int64_t bytes = 0;
  for (const Tensor& x : parcel.tensors) {
    if (x.numel() > (max_tensor_bytes - bytes) / size_of(x.dtype())) {
      throw InputError(
          "with its tensor {}{}, the message is past the limit of {} bytes; "
          "send it in parts, or raise max_message_bytes",
          x.dtype(), x.shape(), max_tensor_bytes);
    }
    bytes += x.bytes();
  }
  return bytes + std::ssize(parcel.body);
}

Pieces Link::Transfer::next_chunk() {
  Pieces chunk;
  for (int64_t room = chunk_bytes; room > 0 && !done();) {
    const Tensor& x = envelope.parcel.tensors[tensor];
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

Link::Link(std::unique_ptr<Transport> transport, Transmit transmit, Recipient recipient)
    : transport_(std::move(transport)),
      transmit_(std::move(transmit)),
      recipient_(std::move(recipient)) {}

void Link::send(Envelope envelope) { waiting_.push_back(std::move(envelope)); }

bool Link::pump() {
  const int64_t before = in_flight_;
  while (in_flight_ + chunk_bytes <= window_bytes && (sending_ || !waiting_.empty())) {
    if (in_flight_ - before >= chunk_bytes) return true;
    Segment segment;
    if (!sending_) {
      sending_ = Transfer{std::move(waiting_.front())};
      waiting_.pop_front();
      segment.header = header_of(sending_->envelope);
    }
    Pieces chunk = sending_->next_chunk();
    segment.chunk = {bytes_in(chunk), sending_->done(), chunks_sent_++};
    if (sending_->done()) sending_.reset();
    in_flight_ += cost(segment);
    transmit_(std::move(segment), transport_->put(std::move(chunk)));
  }
  return false;
}

void Link::receive(Segment segment, const Pieces& payload) {
  in_flight_ -= segment.credit;
  if (!segment.chunk) return;
  if (const uint64_t number = segment.chunk->number; number != chunks_received_) {
    early_.try_emplace(number, std::move(segment), payload);
    return;
  }
  receive_in_order(std::move(segment), payload);
  while (auto next = early_.extract(chunks_received_)) {
    receive_in_order(std::move(next.mapped().first), next.mapped().second);
  }
}

void Link::receive_in_order(Segment segment, const Pieces& payload) {
  if (segment.header.has_value() == receiving_.has_value())
    throw Error("a segment is out of order");
  if (segment.chunk->bytes < 0 || segment.chunk->bytes > chunk_bytes) {
    throw Error("a segment claims {} bytes", segment.chunk->bytes);
  }
  ++chunks_received_;
  owed_ += cost(segment);
  if (segment.header) receiving_ = admit(std::move(*segment.header));
  take(*segment.chunk, payload);
  // Less than a chunk never stops the sender, so small envelopes need no answer.
  if (owed_ >= chunk_bytes) transmit_({.credit = std::exchange(owed_, 0)}, {});
}

Link::Transfer Link::admit(EnvelopeHeader header) const {
  Transfer transfer{
      {std::move(header.to), std::move(header.type), {std::move(header.body)}, header.ticket}};
  Tensors& tensors = transfer.envelope.parcel.tensors;
  try {
    check_tensor_count(std::ssize(header.tensors));
    std::ranges::transform(header.tensors, std::back_inserter(tensors), stand_in);
    recipient_.inspect(transfer.envelope);
    for (Tensor& x : tensors) x = empty_like(x);
  } catch (...) {
    tensors.clear();
    transfer.is_refused = true;
    recipient_.refuse(transfer.envelope, std::current_exception());
  }
  return transfer;
}

void Link::take(Chunk chunk, const Pieces& payload) {
  if (receiving_->is_refused) {
    transport_->skip(chunk.bytes);
  } else {
    const Pieces pieces = receiving_->next_chunk();
    if (bytes_in(pieces) != chunk.bytes || receiving_->done() != chunk.is_last) {
      throw Error("a segment does not fit its envelope's tensors");
    }
    transport_->take(payload, pieces);
    if (chunk.is_last) recipient_.deliver(receiving_->envelope);
  }
  if (chunk.is_last) receiving_.reset();
}

}  // namespace troupe::actors
