#include <algorithm>
#include <filesystem>
#include <random>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "link/transport.hpp"
#include "troupe/tensor/file.hpp"

namespace troupe::actors {
namespace {

constexpr int64_t mapped_bytes = 2 * window_bytes;

/// One process's place in a ring. The link's window keeps the writer from overtaking the reader.
class Cursor {
 public:
  explicit Cursor(std::byte* ring) : ring_(ring) {}

  /// Calls `copy(in the piece, in the ring, count)` for all of `chunk`.
  void advance(const Pieces& chunk, const auto& copy) {
    for (const Piece& piece : chunk) {
      for (std::span<std::byte> rest = piece.bytes; !rest.empty();) {
        const int64_t count = std::min(std::ssize(rest), window_bytes - position_);
        copy(rest.data(), ring_ + position_, count);
        rest = rest.subspan(count);
        skip(count);
      }
    }
  }

  void skip(int64_t bytes) { position_ = (position_ + bytes) % window_bytes; }

 private:
  std::byte* ring_;
  int64_t position_ = 0;
};

class SharedMemory final : public Transport {
 public:
  static std::unique_ptr<Transport> map(Descriptor fd, bool offering) {
    void* memory = ::mmap(nullptr, mapped_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd.get(), 0);
    if (memory == MAP_FAILED) return nullptr;
    return std::make_unique<SharedMemory>(std::move(fd), static_cast<std::byte*>(memory), offering);
  }

  SharedMemory(Descriptor fd, std::byte* memory, bool offering)
      : fd_(std::move(fd)),
        memory_(memory),
        out_(offering ? memory : memory + window_bytes),
        in_(offering ? memory + window_bytes : memory) {}

  ~SharedMemory() override { ::munmap(memory_, mapped_bytes); }

  Pieces put(Pieces chunk) override {
    out_.advance(chunk, [](auto* piece, auto* ring, int64_t n) { std::copy_n(piece, n, ring); });
    return {};
  }

  void take(const Pieces& /*payload*/, const Pieces& chunk) override {
    in_.advance(chunk, [](auto* piece, auto* ring, int64_t n) { std::copy_n(ring, n, piece); });
  }

  void skip(int64_t bytes) override { in_.skip(bytes); }

 private:
  Descriptor fd_;  // Kept open, since the peer opens it through /proc.
  std::byte* memory_;
  Cursor out_;
  Cursor in_;
};

}  // namespace

std::unique_ptr<Transport> offer_shared_memory(MemoryOffer& offer) {
  std::random_device random;
  const std::string name = fmt::format("troupe-{:08x}{:08x}", random(), random());
  Descriptor fd(::memfd_create(name.c_str(), MFD_CLOEXEC));
  if (!fd || ::ftruncate(fd.get(), mapped_bytes) != 0) return nullptr;
  offer = {::getpid(), fd.get(), name};
  return SharedMemory::map(std::move(fd), true);
}

// On another host the path means some other file or none, so the random name is checked first.
std::unique_ptr<Transport> accept_shared_memory(const MemoryOffer& offer) {
  const std::string path = fmt::format("/proc/{}/fd/{}", offer.process, offer.descriptor);
  std::error_code error;
  const std::string target = std::filesystem::read_symlink(path, error);
  if (target != fmt::format("/memfd:{} (deleted)", offer.name)) return nullptr;

  Descriptor fd(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  struct stat status{};
  if (!fd || ::fstat(fd.get(), &status) != 0 || status.st_size != mapped_bytes) return nullptr;
  return SharedMemory::map(std::move(fd), false);
}

}  // namespace troupe::actors
