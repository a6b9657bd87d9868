#include <algorithm>
#include <cstring>

#include "link/transport.hpp"

namespace troupe::actors {
namespace {

class FrameTransport final : public Transport {
 public:
  Pieces put(Pieces chunk) override { return chunk; }
  void skip(int64_t /*bytes*/) override {}

  void take(const Pieces& payload, const Pieces& chunk) override {
    auto next = payload.begin();
    std::span<const std::byte> from;
    for (const Piece& piece : chunk) {
      for (std::span<std::byte> to = piece.bytes; !to.empty();) {
        if (from.empty()) {
          if (next == payload.end()) throw Error("a frame has fewer bytes than its tensors need");
          from = (next++)->bytes;
        }
        const size_t count = std::min(from.size(), to.size());
        std::memcpy(to.data(), from.data(), count);  // GCC 12 makes a byte loop of ranges::copy.
        from = from.subspan(count);
        to = to.subspan(count);
      }
    }
  }
};

}  // namespace

std::unique_ptr<Transport> frame_transport() { return std::make_unique<FrameTransport>(); }

}  // namespace troupe::actors
