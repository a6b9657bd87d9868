#include "link/frame.hpp"

#include <caf/sec.hpp>

#include "troupe/tensor/creation.hpp"

namespace troupe::actors {

caf::error inspect(caf::serializer& out, Frame& frame) {
  int64_t bytes = 0;
  for (const Piece& piece : frame.payload) bytes += std::ssize(piece.bytes);
  caf::error error = out(frame.connection, frame.control, bytes);
  for (const Piece& piece : frame.payload) {
    if (!error) error = out.apply_raw(piece.bytes.size(), piece.bytes.data());
  }
  return error;
}

caf::error inspect(caf::deserializer& in, Frame& frame) {
  int64_t bytes = 0;
  if (caf::error error = in(frame.connection, frame.control, bytes); error || bytes == 0)
    return error;
  if (bytes < 0 || bytes > chunk_bytes) return caf::sec::invalid_argument;
  const Tensor buffer = empty({bytes}, DType::u8);
  frame.payload = {{buffer, {buffer.raw_data(), static_cast<size_t>(bytes)}}};
  return in.apply_raw(bytes, buffer.raw_data());
}

}  // namespace troupe::actors
