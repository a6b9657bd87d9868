#include "fashion_mnist.hpp"

#include <array>
#include <cerrno>
#include <memory>

#include <arpa/inet.h>
#include <zlib.h>

#include "troupe/tensor/creation.hpp"

namespace unet {

// The format is four big-endian numbers, and then a byte for each pixel.
troupe::Tensor read_images(const std::filesystem::path& path) {
  constexpr uint32_t images_of_bytes = 0x803;
  constexpr uint32_t side = 28;
  constexpr uint32_t most_images = 1'000'000;
  const auto fault = [&](const std::string& what) {
    return troupe::InputError(
        "{}: {}; install Debian's package dataset-fashion-mnist, or give a folder with intact "
        "files as --data",
        path.string(), what);
  };

  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file) throw fault(troupe::system_message(errno));
  const auto fill = [&](void* into, size_t bytes) {
    const size_t filled = gzfread(into, 1, bytes, file.get());
    int status = Z_OK;
    gzerror(file.get(), &status);
    if (status == Z_ERRNO) throw fault(troupe::system_message(errno));
    if (status != Z_OK) throw fault("it is damaged");
    return filled == bytes;
  };

  std::array<uint32_t, 4> header{};
  const bool has_header = fill(header.data(), sizeof header);
  for (uint32_t& number : header) number = ntohl(number);
  const auto [kind, count, height, width] = header;
  if (!has_header || kind != images_of_bytes || height != side || width != side) {
    throw fault(fmt::format("it does not hold images of {0} by {0} pixels", side));
  }
  if (count == 0 || count > most_images) throw fault(fmt::format("it claims {} images", count));

  const troupe::Tensor images = troupe::empty({count, 1, side, side}, troupe::DType::u8);
  char beyond = 0;  // zlib compares the checksum when a read meets the end.
  if (!fill(images.raw_data(), images.bytes()) || fill(&beyond, 1)) throw fault("it is damaged");
  return images;
}

}  // namespace unet
