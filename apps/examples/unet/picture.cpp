#include "picture.hpp"

#include <vector>

#include <png.h>

#include "troupe/tensor/file.hpp"
#include "troupe/tensor/ops.hpp"

namespace unet {

void write_picture(const std::filesystem::path& path, const troupe::Tensors& rows) {
  constexpr int64_t zoom = 3;
  // [1, 1, rows * height, images * width]
  const troupe::Tensor sheet = troupe::cat(rows, 2).permute({1, 2, 0, 3}).flatten(2).unsqueeze(0);
  const troupe::Tensor large = upsample(sheet, {zoom * sheet.size(2), zoom * sheet.size(3)});
  const auto pixels = (255 * troupe::clamp(large, 0, 1) + 0.5).to_vector<uint8_t>();

  png_image image{.version = PNG_IMAGE_VERSION,
                  .width = static_cast<png_uint_32>(large.size(3)),
                  .height = static_cast<png_uint_32>(large.size(2)),
                  .format = PNG_FORMAT_GRAY};
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(image);
  std::vector<std::byte> encoded(size);
  if (png_image_write_to_memory(&image, encoded.data(), &size, 0, pixels.data(), 0, nullptr) == 0) {
    throw troupe::Error("write_picture: libpng failed: {}", std::string(image.message));
  }
  troupe::AtomicFile file(path);
  file.write(std::span(encoded).first(size));
  file.commit();
}

}  // namespace unet
