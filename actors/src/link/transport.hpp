#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "troupe/actors/wire.hpp"

namespace troupe::actors {

/// Some bytes of a contiguous tensor in host memory, which this keeps alive.
struct Piece {
  Tensor owner;
  std::span<std::byte> bytes;
};

using Pieces = std::vector<Piece>;

int64_t bytes_in(const Pieces& pieces);

/// The most tensor bytes in one frame, so that other links get their turn.
inline constexpr int64_t chunk_bytes = 1 << 20;
/// The most tensor bytes that one direction of a link has on their way.
inline constexpr int64_t window_bytes = 4 * chunk_bytes;

/// Moves chunks of tensor bytes between the two ends of a link, in order.
class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  /// Takes a chunk, and returns what must travel inside the frame that announces it.
  virtual Pieces put(Pieces chunk) = 0;
  /// At the other end: fills `chunk`, given what travelled inside the frame.
  virtual void take(const Pieces& payload, const Pieces& chunk) = 0;
  /// At the other end, in place of `take`: discards a chunk of that size.
  virtual void skip(int64_t bytes) = 0;
};

/// The bytes travel inside the frames, over TLS.
std::unique_ptr<Transport> frame_transport();

/// How a process on the same host finds a block of shared memory.
struct MemoryOffer {
  int process = 0;
  int descriptor = 0;
  std::string name;
  std::array<int, 2> pipes{};  ///< The descriptors of the pipes from and to that process.

  TROUPE_FIELDS(process, descriptor, name, pipes)
};

/// The bytes travel through a ring in shared memory, one per direction. The memory has no name in
/// any file system, so it ends with the last process that maps it, however that process ends.
/// Both functions return null if they cannot map it, as when the offer is from another host.
std::unique_ptr<Transport> offer_shared_memory(MemoryOffer& offer);
std::unique_ptr<Transport> accept_shared_memory(const MemoryOffer& offer);

}  // namespace troupe::actors
