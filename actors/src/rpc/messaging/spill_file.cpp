#include "rpc/messaging/spill_file.hpp"

#include <cerrno>
#include <cstdlib>

#include <fcntl.h>
#include <unistd.h>

#include "troupe/tensor/creation.hpp"

namespace troupe::rpc {
namespace {

/// The stretches of memory that hold a payload's bytes.
std::vector<std::span<std::byte>> stretches_of(Payload& payload) {
  std::vector stretches{std::as_writable_bytes(std::span(payload.body))};
  for (const Tensor& x : payload.tensors) stretches.emplace_back(x.raw_data(), x.bytes());
  return stretches;
}

/// Runs `pread` or `pwrite` over all of them. Returns false on failure.
bool transfer_all(const auto& transfer, int file, int64_t position, Payload& payload) {
  for (std::span<std::byte> rest : stretches_of(payload)) {
    while (!rest.empty()) {
      const ssize_t count = transfer(file, rest.data(), rest.size(), position);
      if (count <= 0) return false;
      rest = rest.subspan(count);
      position += count;
    }
  }
  return true;
}

int64_t bytes_of(Payload& payload) {
  int64_t bytes = 0;
  for (const std::span<std::byte> stretch : stretches_of(payload)) bytes += std::ssize(stretch);
  return bytes;
}

}  // namespace

SpillFile::SpillFile(std::filesystem::path folder) : folder_(std::move(folder)) {
  std::string name = folder_ / "troupe-spill-XXXXXX";
  file_ = Descriptor(::mkostemp(name.data(), O_CLOEXEC));
  if (!file_) fail();
  ::unlink(name.c_str());
}

SpillFile::Extent SpillFile::write(Payload& payload) {
  Extent extent{end_.fetch_add(bytes_of(payload)), std::ssize(payload.body)};
  if (!transfer_all(::pwrite, file_.get(), extent.position, payload)) fail();
  for (const Tensor& x : std::exchange(payload.tensors, {}))
    extent.tensors.push_back({x.shape(), x.dtype(), x.requires_grad()});
  std::string().swap(payload.body);
  return extent;
}

void SpillFile::read(const Extent& extent, Payload& payload) const {
  payload.body.resize(extent.body_bytes);
  for (const auto& [shape, dtype, requires_grad] : extent.tensors)
    payload.tensors.push_back(empty(shape, dtype).requires_grad_(requires_grad));
  if (!transfer_all(::pread, file_.get(), extent.position, payload)) fail();
  // Where the file system cannot do this, the room is freed with the file.
  ::fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, extent.position,
              bytes_of(payload));
}

void SpillFile::fail() const {
  throw Error(
      "a mailbox is full, and the messages for it cannot wait in {}: {}; send less from one "
      "handler, use stream_to, or set Options::spill_folder",
      folder_.string(), system_message(errno));
}

}  // namespace troupe::rpc
