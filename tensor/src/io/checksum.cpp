#include "troupe/tensor/checksum.hpp"

#include <new>

#include <xxhash.h>

namespace troupe {

Checksum::Checksum()
    : state_(XXH3_createState(), [](XXH3_state_t* state) { XXH3_freeState(state); }) {
  if (!state_) throw std::bad_alloc();
  XXH3_64bits_reset(state_.get());
}

Checksum& Checksum::add(std::span<const std::byte> bytes) {
  XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
  return *this;
}

Checksum& Checksum::add(const Tensor& tensor) {
  const Tensor host = tensor.to_host(tensor.dtype());
  return add(std::span(host.raw_data(), host.bytes()));
}

std::string Checksum::text() const {
  return fmt::format("{:016x}", XXH3_64bits_digest(state_.get()));
}

}  // namespace troupe
